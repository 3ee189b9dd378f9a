"""Where cells live: containers or virtualenvs. A runtime knows nothing of pytest or MPI."""
