"""A plan as Buildkite steps. docs/buildkite.md has the limits that shape them."""
