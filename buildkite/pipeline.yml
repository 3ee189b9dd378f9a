# Point a Buildkite pipeline at this file. Add a selection, --source or --package to the first line.
steps:
  - label: Plan the matrix
    command: |
      buildkite/harness pipeline > steps.yml
      buildkite-agent pipeline upload --no-interpolation steps.yml
