# Point a scheduled pipeline at this file. SWEEP, in the schedule or a manual build, names the sweep.
steps:
  - label: Plan the sweep
    command: |
      buildkite/harness pipeline --sweep "$${SWEEP:-cuda}" --fail-on new > steps.yml
      buildkite-agent pipeline upload --no-interpolation steps.yml
