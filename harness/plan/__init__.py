"""Turn a project and a selection into the jobs to run."""
