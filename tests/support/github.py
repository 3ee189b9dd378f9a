"""Runs a workflow with `act`, on this machine, with stand-ins for the actions that it uses."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import yaml

from support.needs import missing, need_command
from support.project import DATA, HARNESS, TIMEOUT

WORKFLOW = ".github/workflows/harness.yml"
LOOPBACK_ONLY = [sys.executable, str(Path(__file__).with_name("loopback_only.py"))]
NEW_NETWORK = ["unshare", "--net", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
# Each stand-in's repository and folder. act copies the project in place of running `checkout`.
ACTIONS = {
    "upload": ("actions/upload-artifact@v7", ""),
    "download": ("actions/download-artifact@v8", ""),
    "restore": ("actions/cache@v5", "restore"),
    "save": ("actions/cache@v5", "save"),
}
INPUTS = (
    "path name include-hidden-files if-no-files-found pattern merge-multiple github-token "
    "key restore-keys lookup-only fail-on-cache-miss"
)
OFFLINE = (
    "--action-offline-mode --no-cache-server --container-daemon-socket=- --secret=GITHUB_TOKEN=none"
)


@dataclass
class Command:
    name: str
    properties: dict
    data: str


def commands_in(log):
    """Find all that the runner could take for a command, whether or not it knows the name."""
    found = []
    for line in re.split(r"\r\n|\r|\n", log):
        if match := re.match(r"[\s\ufeff]*::([^ ]*?)(?: (.*?))?::(.*)", line):
            pairs = (pair.split("=", 1) for pair in (match[2] or "").split(",") if pair)
            found.append(Command(match[1], {k: unquote(v) for k, v in pairs}, unquote(match[3])))
        elif match := re.search(r"##\[(.*?)\](.*)", line):
            found.append(Command(match[1], {}, match[2]))
    return found


@dataclass
class Job:
    passed: bool = True
    log: str = ""
    summary: str = ""
    matrix: dict = field(default_factory=dict)
    # The workflow commands that act found in its output.
    issued: list = field(default_factory=list)

    def commands(self, *names):
        return [command for command in self.issued if command.name in names or not names]

    def take(self, entry):
        """Take one line of act's log."""
        self.matrix = entry["matrix"]
        name = entry.get("command")
        if name == "summary":
            self.summary += entry["content"]
        elif name and name not in ("set-output", "add-path"):
            # act ends a command's properties at the last `::`, and GitHub at the first.
            self.issued += commands_in(entry["raw"])
            self.log += entry["raw"]
        elif entry.get("raw_output"):
            self.log += entry["msg"]
        # act calls a matrix's entry failed once another has failed, so those go by their steps.
        ending = entry.get("stepResult" if self.matrix else "jobResult")
        if ending == "failure":
            self.passed = False


class WorkflowRun:
    """One run of a workflow. Each call of `run` is an attempt, whose results go in `jobs`.

    It has no network, so its cells have to be built already.
    """

    def __init__(self, project, repository=None):
        need_command(*NEW_NETWORK, "true")
        if not shutil.which("act"):
            missing("act is not on PATH; .ci/install-tools installs it")
        self.project = project
        self.repository = repository or project.root
        self.home = Path(tempfile.mkdtemp(prefix="github-", dir=project.temporary.parent))
        self.artifacts = self.home / "artifacts"
        # The runs of a project share these.
        self.caches = self.home.with_name("github-caches")
        for folder in (self.artifacts, self.caches):
            folder.mkdir(exist_ok=True)
        self.jobs = {}
        self.attempt = 0

    @property
    def verdicts(self):
        return {name: job.passed for name, job in self.jobs.items()}

    def run(self, event="push", payload=None, only=(), options=(), **variables):
        """Run all jobs, or of the matrices `only` those entries, as "Re-run failed jobs" does.

        tests/data/github-action has the `variables` that make an action fail.
        """
        self.attempt += 1
        (self.home / "event.json").write_text(json.dumps(payload or {}))
        variables.update(
            GITHUB_RUN_ID=self.home.name,
            GITHUB_RUN_ATTEMPT=self.attempt,
            STAND_IN_ARTIFACTS=self.artifacts,
            STAND_IN_CACHES=self.caches,
        )
        argv = ["act", event, "--json", *OFFLINE.split(), *options, *self._stand_ins()]
        argv += ["--platform=ubuntu-latest=-self-hosted", "--platform=own-gpu=-self-hosted"]
        argv += [f"--eventpath={self.home}/event.json", f"--action-cache-path={self.home}/act"]
        argv += [f"--env={name}={value}" for name, value in variables.items()]
        argv += [f"--matrix=name:{name}" for name in only]
        path = os.pathsep.join([str(Path(HARNESS).parent), self.project.environment["PATH"]])
        # act gives each step a terminal, and GitHub does not.
        own = {"PATH": path, "ACT_DISABLE_VERSION_CHECK": "1", "NO_COLOR": "1"}
        done = subprocess.run(
            [*NEW_NETWORK, *LOOPBACK_ONLY, *argv],
            cwd=self.repository,
            env={**self.project.environment, **own},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT,
        )
        (self.home / "act.log").write_text(done.stdout)
        self.jobs = _jobs_in(done.stdout)
        for name, job in self.jobs.items():
            print(f"== {name}: {job.passed}\n{job.log}")
        assert self.jobs, done.stdout
        return self

    def _stand_ins(self):
        """Write the actions, and return the options that make act use them."""
        options = set()
        for name, (repository, folder) in ACTIONS.items():
            home = self.home / "actions" / repository
            (home / folder).mkdir(parents=True, exist_ok=True)
            step = {
                "shell": "bash",
                "env": {"INPUTS": "${{ toJSON(inputs) }}"},
                "run": f"{sys.executable} -S {DATA / 'github-action'} {name}",
            }
            inputs = {key: {"required": False} for key in INPUTS.split()}
            action = {"inputs": inputs, "runs": {"using": "composite", "steps": [step]}}
            (home / folder / "action.yml").write_text(yaml.safe_dump(action))
            options.add(f"--local-repository={repository}={home}")
        return sorted(options)


def _jobs_in(log):
    jobs = {}
    for line in log.split("\n"):
        entry = json.loads(line) if line.startswith("{") else {}
        if "stepID" in entry or "step" in entry or entry.get("jobResult") == "failure":
            name = entry["matrix"].get("name", entry["jobID"])
            jobs.setdefault(name, Job()).take(entry)
    return jobs
