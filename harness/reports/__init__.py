"""Results for people: the terminal, Markdown and HTML. Reports read results, and nothing else."""
