"""Find a job's tests, in the project, a checkout or a git repository."""
