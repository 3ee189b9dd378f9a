"""Turn events into runs, runs into each test's verdict, and parts into a job's. It does no I/O."""
