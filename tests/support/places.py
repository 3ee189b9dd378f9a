"""The three places in which a job can have several nodes, behind one interface for the tests.

`.ci/slurm-cluster` and `.ci/kube-cluster` start the clusters. docs/contributing.md says how.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from support.needs import missing, need_docker, need_kubernetes_client
from support.project import REPOSITORY

SERVER_FOLDER = re.compile("h[0-9a-f]{8}")
ROLE = REPOSITORY / "harness/backends/kubernetes/role.yml"


def output(*argv, **options):
    return subprocess.check_output(list(map(str, argv)), text=True, **options)


class Docker:
    """The `place` fixture makes and closes it. In between, a test starts runs and fails nodes."""

    options = ()

    def __init__(self, project):
        need_docker()
        self.project = project
        project.runtime = "docker"

    def start(self, *arguments, **options):
        return self.project.start("run", *self.options, *arguments, **options)

    def finish(self, process):
        """Wait for a run, and check that it left nothing behind."""
        outcome = self.project.finish(process)
        left = self.leftovers()
        assert not left, left
        return outcome

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def leftovers(self):
        listing = ["docker", "network", "ls", "-q", f"--filter=label=test.mark={self.project.mark}"]
        return [*self.project.leftovers(), *self.project.snapshots(), *output(*listing).split()]

    def container_of(self, node):
        ask = "docker", "inspect", "--format={{.Config.Hostname}}"
        for container in self.project.containers():
            if output(*ask, container).strip() == node:
                return container
        raise LookupError(f"No container is {node}")

    def fail(self, node):
        output("docker", "kill", self.container_of(node))

    def boot(self, node):
        """The next container is a new one anyway."""

    def close(self):
        pass


class Cluster(Docker):
    """A cluster that outlives the test. `close` boots the nodes that the test has failed."""

    script = variable = None

    def __init__(self, project):
        if self.variable not in os.environ:
            missing(f"{self.variable} names no folder in which .ci/{self.script} has started")
        self.project = project
        self.home = Path(os.environ[self.variable])
        self.failed = set()
        # A job on several nodes needs the cluster's network.
        project.config["safe_without"] = ["network_mode"]
        project.environment["PATH"] = f"{self.home}/bin:{project.environment['PATH']}"

    def control(self, action, *arguments):
        return output(REPOSITORY / ".ci" / self.script, action, self.home, *arguments)

    def fail(self, node):
        self.failed.add(node)
        self.control("fail", node)

    def boot(self, node):
        self.failed.discard(node)
        self.control("boot", node)

    def close(self):
        for node in list(self.failed):
            self.boot(node)


class Slurm(Cluster):
    script = "slurm-cluster"
    variable = "HARNESS_TESTS_SLURM"
    options = ("--backend", "slurm")

    def call(self, program, *arguments, **options):
        return output(self.home / "bin" / program, *arguments, **options)

    def administer(self, *argv):
        return self.control("exec", "login", *argv)

    def queue(self):
        # A job stays as COMPLETING until its dead node is back.
        states = "PENDING,RUNNING" + ("" if self.failed else ",COMPLETING")
        return self.call(
            "squeue", "--noheader", f"--states={states}", "--format=%A %T"
        ).splitlines()

    def leftovers(self):
        alive = {"node1", "node2"} - self.failed
        files = []
        for node in alive:
            files += self.control("exec", node, "ls", "/tmp").split()
        return [*self.project.leftovers(), *self.queue(), *filter(SERVER_FOLDER.fullmatch, files)]

    def close(self):
        self.call("scancel", "--me")
        super().close()


class Kubernetes(Cluster):
    """The harness gets a `restricted` namespace of its own, and only the Role that we ship."""

    script = "kube-cluster"
    variable = "HARNESS_TESTS_KUBERNETES"

    def __init__(self, project):
        need_docker()
        need_kubernetes_client()
        super().__init__(project)
        project.runtime = "docker"
        self.namespace = f"test-{project.mark[:8]}"
        settings = dict(
            line.split("=") for line in (self.home / "etc/settings").read_text().split()
        )
        self.registry = f"127.0.0.1:{json.loads(settings['registry_port'])}/cells"
        self.options = ("--backend", "kubernetes", "--registry", self.registry)
        self.kubectl("create", "namespace", self.namespace)
        level = "pod-security.kubernetes.io/enforce=restricted"
        self.kubectl("label", "namespace", self.namespace, level)
        self.kubectl("create", "--filename", ROLE)
        self.kubectl("create", "serviceaccount", "ci")
        account = f"--serviceaccount={self.namespace}:ci"
        self.kubectl("create", "rolebinding", "ci", "--role=harness", account)
        self.kubeconfig = yaml.safe_load((self.home / "kubeconfig").read_text())
        self.kubeconfig["users"][0]["user"] = {"token": self.kubectl("create", "token", "ci")}
        self.kubeconfig["contexts"][0]["context"]["namespace"] = self.namespace
        self.save_kubeconfig()

    def save_kubeconfig(self):
        file = self.project.write("../kubeconfig", yaml.safe_dump(self.kubeconfig))
        self.project.environment["KUBECONFIG"] = str(file.resolve())

    def kubectl(self, *arguments, **options):
        flags = f"--kubeconfig={self.home}/kubeconfig", f"--cache-dir={self.home}/cache"
        program = self.home / "bin/kubectl"
        namespace = f"--namespace={self.namespace}"
        return output(program, *flags, namespace, *arguments, **options).strip()

    def queue(self):
        return self.kubectl("get", "jobs,pods", "--output=name").split()

    def leftovers(self):
        return [*self.project.leftovers(), *self.queue()]

    def close(self):
        self.kubectl("delete", "namespace", self.namespace, "--wait=false")
        super().close()


PLACES = {"docker": Docker, "slurm": Slurm, "kubernetes": Kubernetes}


def in_venv_and_once_in_docker(name, cases, docker):
    """Run a test of `anywhere` with each of these cases in a virtualenv, and with one in Docker."""
    pairs = [pytest.param("venv", value, id=f"venv-{label}") for label, value in cases.items()]
    pairs.append(
        pytest.param("docker", cases[docker], id=f"docker-{docker}", marks=pytest.mark.slow)
    )
    return pytest.mark.parametrize(("anywhere", name), pairs, indirect=["anywhere"])


def on(name):
    """Mark a test as one that needs a cluster to itself, since some pull a node's plug."""
    return pytest.mark.xdist_group(name) if name != "docker" else ()


def each(*names):
    """Run a test with `place` as each of these in turn, or as all three."""
    places = [pytest.param(name, marks=on(name)) for name in names or PLACES]
    return pytest.mark.parametrize("place", places, indirect=True)
