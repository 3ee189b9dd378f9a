"""A data set is mounted, and not copied."""

import pytest

PLACE = "/harness-job/work/data"


@pytest.fixture
def data(project):
    return project.write("dataset/rows", "1 2 3").parent


def test_a_bind_among_the_files_works_in_every_runtime_and_is_left_as_it_was(anywhere, data):
    anywhere.write("data/rows", "hidden by the volume")
    anywhere.write("data/other", "hidden too")
    anywhere.cell("cell", volumes=[f"./dataset:{PLACE}"])
    code = "def test_a(): assert open('data/rows').read() and not os.path.exists('dataset')"
    anywhere.suite(code, setup="test -f data/rows", ranks=2)
    assert anywhere.run().verdicts == {"test_a": "passed"}
    assert {path.name: path.read_text() for path in data.iterdir()} == {"rows": "1 2 3"}


def test_docker_mounts_anywhere_and_read_only(in_docker, data):
    volumes = ["./dataset:/data:ro", "./new:/cache", {"type": "tmpfs", "target": "/fast"}]
    in_docker.cell("cell", volumes=volumes)
    code = """
        def test_a():
            assert open("/data/rows").read() == "1 2 3"
            assert os.path.ismount("/fast")
            open("/cache/made", "w").close()
            with pytest.raises(OSError, match="Read-only"):
                open("/data/rows", "w")
    """
    in_docker.suite(code)
    assert in_docker.run().status == 0
    assert (in_docker.root / "new/made").exists()


def test_a_runtime_that_cannot_mount_says_so(project, data):
    project.cell("cell", volumes=["./dataset:/data"])
    project.suite("def test_a(): open('dataset/rows')")
    run = project.run()
    assert (run.status, run.job["status"]) == (3, "not-run")
    assert "only Docker can mount the volume at /data" in run.job["reason"]
    project.config["ignore_compose_keys"] = ["volumes"]
    assert project.run().status == 0


def test_a_missing_data_set_is_not_mounted_as_an_empty_one(anywhere):
    anywhere.cell("cell", volumes=[f"./absent:{PLACE}:ro"])
    anywhere.suite("def test_a(): pass")
    run = anywhere.run()
    assert (run.status, run.job["reason"].endswith("absent, does not exist")) == (3, True)
    assert not (anywhere.root / "absent").exists()


def test_a_mounted_package_keeps_its_files(project):
    marker = project.write("../checkout/__init__.py", "")
    project.cell("cell", volumes=["../checkout:/harness-job/work/mpi4py"])
    project.script("pass")
    assert project.run().status == 0
    assert marker.exists()
