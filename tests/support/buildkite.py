"""Stands in for Buildkite: runs uploaded steps in dependency order, each in a clean checkout."""

import http.server
import json
import os
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import yaml

from support.project import DATA, HARNESS, REPOSITORY

LOST = -1
MAX_ARTIFACTS = 5000


class Build:
    """One build. Make it from a project, call `run` once, and then read `statuses` and `logs`."""

    def __init__(self, project, number=1, branch="main"):
        project.save()
        self.project = project
        self.number = number
        self.home = project.root.parent / "builds" / f"build-{number}"
        self.home.mkdir(parents=True)
        self.branch = branch
        (self.home / "branch").write_text(branch)
        # By a step's label: the exit status of each attempt, and the last attempt's log.
        self.statuses = {}
        self.logs = {}
        self.passed = True

    def run(self, first_file="pipeline.yml", interfere=lambda step, attempt: None):
        """`interfere` may return LOST, or variables to add to one attempt's environment.

        With STAND_IN_QUOTA, the agent uploads nothing of `artifact_paths`, as at its quota.
        """
        text = (REPOSITORY / "buildkite" / first_file).read_text().replace("$$", "$")
        waiting = yaml.safe_load(text)["steps"]
        failed = set()
        done = set()
        uploads = 0
        while waiting:
            ready = [step for step in waiting if done.issuperset(step.get("depends_on", []))]
            step = ready[0]
            waiting.remove(step)
            failed_needs = failed.intersection(step.get("depends_on", []))
            is_blocked = failed_needs and not step.get("allow_dependency_failure")
            if is_blocked or not self._passes(step, interfere):
                failed.add(step.get("key"))
            done.add(step.get("key"))
            upload = self.home / f"upload-{uploads}.yml"
            if upload.exists():
                waiting += yaml.safe_load(upload.read_text())["steps"]
                uploads += 1
        self.passed = not failed
        return self

    @property
    def annotation(self):
        (file,) = self.home.glob("annotation-*")
        return file.stem.partition("-")[2], file.read_text()

    def _passes(self, step, interfere):
        statuses = []
        self.statuses[step["label"]] = statuses
        rules = step.get("retry", {}).get("automatic", [])
        retries = {rule.get("exit_status"): rule["limit"] for rule in rules}
        soft_failures = [rule["exit_status"] for rule in step.get("soft_fail", [])]
        while True:
            status = self._attempt(step, interfere(step, len(statuses)))
            statuses.append(status)
            if len(statuses) > retries.get(status, 0):
                return status == 0 or status in soft_failures

    def _attempt(self, step, interference):
        if interference == LOST:
            return LOST
        checkout = self.home / "checkout"
        artifacts = self.home / "artifacts" / step.get("key", "first")
        for folder in (checkout, artifacts):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.project.root, checkout)
        shutil.copytree(REPOSITORY / "buildkite", checkout / "buildkite")
        environment = {
            **self.project.environment,
            "PATH": os.pathsep.join([str(DATA), str(Path(HARNESS).parent), os.environ["PATH"]]),
            "STAND_IN_BUILD": str(self.home),
            "BUILDKITE": "true",
            "BUILDKITE_BUILD_ID": self.home.name,
            "BUILDKITE_BRANCH": self.branch,
            "BUILDKITE_JOB_ID": artifacts.name,
            **(interference or {}),
        }
        done = subprocess.run(
            ["bash", "-ec", step["command"]],
            cwd=checkout,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.logs[step["label"]] = done.stdout
        print(f"== {step['label']}: {done.returncode}\n{done.stdout}")
        if "STAND_IN_QUOTA" in environment:
            return done.returncode
        for pattern in step.get("artifact_paths", []):
            for file in checkout.glob(pattern):
                if file.is_file():
                    target = artifacts / file.relative_to(checkout)
                    assert not target.exists(), "it could not be downloaded"
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, target)
        assert sum(file.is_file() for file in artifacts.rglob("*")) <= MAX_ARTIFACTS
        return done.returncode


class Api(http.server.BaseHTTPRequestHandler):
    """The two REST calls that find an earlier build's artifact. `server.builds` is their folder."""

    def do_GET(self):
        url = urlparse(self.path)
        builds = self.server.builds
        query = parse_qs(url.query)
        if self.headers["Authorization"] != "Bearer token":
            return self.send_error(401)
        if found := re.search(r"/builds/(\d+)/artifacts$", url.path):
            (path,) = query["path"]
            jobs = builds.glob(f"build-{found[1]}/artifacts/*")
            stored = [job for job in jobs if (job / path).exists()]
            reply = [{"path": path, "state": "finished", "job_id": job.name} for job in stored]
        else:
            (mark,) = [key[len("meta_data[") : -1] for key in query if key.startswith("meta_data[")]
            marked = sorted((file.parent for file in builds.glob(f"*/meta-{mark}")), reverse=True)
            on_branch = [
                home for home in marked if [(home / "branch").read_text()] == query["branch"]
            ]
            reply = [_described(home) for home in on_branch]
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(json.dumps(reply).encode())


def _described(home):
    marks = {file.name.removeprefix("meta-"): file.read_text() for file in home.glob("meta-*")}
    return {"id": home.name, "number": int(home.name.partition("-")[2]), "meta_data": marks}


@contextmanager
def serving(builds):
    """Give the variables with which a job reaches the API for a folder of builds."""
    with http.server.HTTPServer(("127.0.0.1", 0), Api) as api:
        api.builds = builds
        threading.Thread(target=api.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {
                "BUILDKITE_API_URL": f"http://127.0.0.1:{api.server_port}",
                "BUILDKITE_API_TOKEN": "token",
                "BUILDKITE_ORGANIZATION_SLUG": "org",
                "BUILDKITE_PIPELINE_SLUG": "nightly",
            }
        finally:
            api.shutdown()
