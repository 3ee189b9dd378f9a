"""Let a test reach a long timeout quickly, so that no start-up has to beat a short one."""

# A test process runs this in place of a hang. The file lasts only as long as its attempt.
HANG = "open('hung', 'w').close(); time.sleep(9999)"

_SITECUSTOMIZE = """
    import os, time
    real, gained = time.clock_gettime, [0.0]
    def clock_gettime(clock):
        gained[0] += 0.5 * os.path.exists("hung")
        return real(clock) + gained[0]
    time.clock_gettime = clock_gettime
"""


def with_fast_clock(project):
    """Return the keys of a suite whose agent's clock races once a process has run `HANG`."""
    project.write("fast_clock/sitecustomize.py", _SITECUSTOMIZE)
    # Only the agent starts in the folder above the tests, so only it finds this.
    return {"env": {"PYTHONPATH": "work/fast_clock"}, "timeout": 90, "startup_timeout": 90}
