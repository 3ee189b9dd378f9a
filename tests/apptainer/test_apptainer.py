"""Images on a real Slurm cluster. To convert one takes a minute, so CI leaves this out."""

from contextlib import closing

from support.needs import need_command, need_docker
from support.places import Slurm
from support.project import Project

GPU = {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"]}]}}}
CODE = """
    def test_a():
        assert (sys.prefix, os.environ.get("OF_THE_LOGIN_NODE")) == ("/opt/venv", None)
        assert len(set(comm.allgather(os.uname().nodename))) == 2
        assert open("data/file").read() == "mounted"
        assert os.getcwd().startswith("/run/node/scratch/")
"""


def test_images_run_through_apptainer(tmp_path):
    need_docker()
    need_command("apptainer", "--version")
    project = Project(tmp_path, tmp_path / "cache", "auto")
    project.config["slurm"] = {"containers": "apptainer", "scratch": "/run/node/scratch"}
    project.write("../data/file", "mounted")
    project.cell("cell", volumes=[f"{tmp_path}/data:/harness-job/work/data:ro"])
    project.environment.update(OF_THE_LOGIN_NODE="1")
    project.suite(CODE, ranks=2, nodes=2)
    with closing(Slurm(project)) as slurm:
        # The first run converts the image, which may take longer than a run is given.
        assert slurm.start(stdout=None, stderr=None).wait() == 0
        assert slurm.run().verdicts == {"test_a": "passed"}
        project.cell("cell", deploy=GPU)
        project.suite("def test_a(): open(os.environ['CUDA_CACHE_PATH'] + '/kernel', 'w')")
        # The cluster's GPUs are only numbers, so the job is red.
        assert slurm.run().status == 1
        assert (tmp_path / "cache/cuda-0/kernel").exists()
