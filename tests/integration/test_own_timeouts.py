"""Tests that are ended by a time limit of their own."""

from support.project import MPI, PLUGINS

TESTS = """
    def hang():
        if rank == 1:
            time.sleep(999)
        comm.Barrier()
    @pytest.mark.timeout(2, method="thread", func_only=True)
    def test_thread(): hang()
    @pytest.mark.timeout(2, method="signal", func_only=True)
    def test_signal(): hang()
    def test_horovod_would_warn_in_time():
        assert os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] == "1"
"""


def test_pytest_timeout_is_a_stall_of_the_rank_that_was_elsewhere(project):
    project.cell("cell", {"REQUIREMENTS": f"{PLUGINS} {MPI}"})
    project.suite(TESTS, ranks=2, grace=1)
    run = project.run()
    assert list(run.verdicts.values()) == ["failed", "failed", "passed"]
    causes = [test["cause"] for test in run.job["tests"][:2]]
    assert [(cause["category"], cause["rank"]) for cause in causes] == [("stall", 1)] * 2
