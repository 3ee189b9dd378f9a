"""Prove the GPU path on this machine, with its own Python and PyTorch. `make check-gpu` runs this.

It exits 0 if every check passed, 1 if one failed, and 3 if there is no GPU or no PyTorch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.backends.local.machine import find_gpus

HERE = Path(__file__).parent
TIMEOUT = 120


class Failed(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise Failed(problem)


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        require(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.1)


def problem_of(job):
    return "; ".join(test["message"] for test in job["tests"] if test["message"]) or job["reason"]


class Checks:
    """Each check returns what it saw, or raises Failed."""

    def __init__(self, gpus, out, signals):
        self.gpus, self.out, self.signals = gpus, out, signals
        self.facts, self.free, self.started = {}, None, []

    def start(self, name, suite, *options, cell="host", gpus=1):
        argv = [sys.executable, "-m", "harness", "run", "--runtime", "host", "--strict"]
        argv += ["--config", HERE / "harness.toml", "--out", self.out / name]
        environment = {
            **os.environ,
            "CHECK_GPU_SIGNALS": str(self.signals),
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in self.gpus[:gpus]),
        }
        (self.out / name / "results.json").unlink(missing_ok=True)
        with (self.out / f"{name}.log").open("w") as log:
            selection = ["--cell", cell, "--suite", suite, *options]
            process = subprocess.Popen([*argv, *selection], env=environment, stdout=log, stderr=log)
        self.started.append(process)
        return process

    def finish(self, process, name, status):
        wait_until(lambda: process.poll() is not None, name)
        results = self.out / name / "results.json"
        require(results.exists(), f"the harness left no results. See {name}.log")
        (job,) = json.loads(results.read_text())["jobs"]
        ended = f"the harness exited with {process.returncode}, not {status}"
        require(process.returncode == status, f"{ended}: {problem_of(job) or 'all passed'}")
        return job

    def run(self, name, suite, status, *options, **keys):
        return self.finish(self.start(name, suite, *options, **keys), name, status)

    def fault(self, suite, category, words):
        test = self.run(suite, suite, 1)["tests"][0]
        said = f"[{test['cause']['category']}] {test['message']}" if test["cause"] else "no cause"
        is_named = words in said or any(words in run["details"] for run in test["runs"])
        require(said.startswith(f"[{category}]") and is_named, f"the report says: {said}")
        return said

    def free_memory(self, name):
        job = self.run(name, "compute", 0)
        return job, int((self.signals / "free").read_text())

    def discovery(self):
        job, self.free = self.free_memory("first")
        self.facts = job["loaded"]["facts"]
        require(job["gpus"] == [self.gpus[0].uuid], f"the job leased {job['gpus']}")
        return f"{self.facts['gpus']}, driver {self.facts['driver']}, {self.free} MiB free"

    def probe(self):
        versions = {name: self.facts.get(name, "") for name in ("cuda", "cudnn", "nccl")}
        said = ", ".join(f"{name} {version or 'unknown'}" for name, version in versions.items())
        require(all(version[:1].isdigit() for version in versions.values()), said)
        built = self.facts["torch.built"]
        require(built.startswith(f"cuda {versions['cuda'].split('.')[0]}."), f"{said}; {built}")
        return said

    def lease(self):
        holder = self.start("holder", "hold")
        try:
            is_holding = (self.signals / "holding").exists
            wait_until(lambda: is_holding() or holder.poll() is not None, "the first harness")
            rival = self.start("rival", "compute")
            # It writes its results for the first time just before it asks for the GPU.
            wait_until((self.out / "rival/results.json").exists, "the second harness")
            time.sleep(3)
        finally:
            (self.signals / "release").touch()
        first, second = self.finish(holder, "holder", 0), self.finish(rival, "rival", 0)
        gap = second["started"] - first["started"] - first["seconds"]
        require(first["gpus"] == second["gpus"] and gap > -0.01, "both had the GPU at once")
        return "a second harness waited for the GPU"

    def wrong_pin(self):
        said = problem_of(self.run("wrong-pin", "compute", 1, cell="wrong-pin"))
        cudnn = f"cuDNN 7.0.5 is pinned, but the tests had {self.facts.get('cudnn')}"
        require(cudnn in said and "torch==0.4.1 is pinned, but" in said, f"the report says: {said}")
        return cudnn

    def nccl_collective(self):
        ranks = 1 if self.gpus[0].is_slice else min(2, len(self.gpus))
        self.run("nccl", "nccl", 0, "--ranks", str(ranks), gpus=ranks)
        return "all_reduce on two GPUs" if ranks > 1 else "all_reduce on one GPU, with one rank"

    def replicas(self):
        (check,) = [one for one in self.run("replicas", "replicas", 0)["checks"] if one["remark"]]
        require(check["state"] == "met", check["remark"])
        self.fault("drift", "divergence", "rank 1 differ from those of rank 0 from one of steps 17")
        return "two ranks agreed on CUDA tensors, and one changed weight was found"

    def out_of_memory(self):
        return self.fault("out-of-memory", "out-of-memory", "CUDA out of memory")

    def device_side_assert(self):
        return self.fault("device-assert", "crash", "device-side assert")

    def hang_in_cuda(self):
        return self.fault("hang", "stall", "torch.cuda.synchronize")

    def memory_is_free(self):
        _, free = self.free_memory("last")
        require(self.free, "there is no first reading to compare with")
        # The hung job held a quarter. A display's own share moves a little.
        require(free > 0.95 * self.free, f"{free} MiB are free, of {self.free} MiB before")
        return f"{free} MiB, and {self.free} MiB before"


CHECKS = [
    Checks.discovery,
    Checks.probe,
    Checks.lease,
    Checks.wrong_pin,
    Checks.nccl_collective,
    Checks.replicas,
    Checks.out_of_memory,
    Checks.device_side_assert,
    Checks.hang_in_cuda,
    Checks.memory_is_free,
]


def usable_gpus():
    """Return the GPUs, newest and whole first, or end with the reason that there are none."""
    inventory = find_gpus(os.environ)
    if not inventory.gpus:
        print(f"Nothing was checked: {inventory.fault or 'this machine has no GPU'}.")
        sys.exit(3)
    has_torch = '"$(command -v python || command -v python3)" -c "import torch"'
    if subprocess.run(["sh", "-c", has_torch]).returncode:
        print("Nothing was checked: the python on PATH cannot import PyTorch.")
        sys.exit(3)
    best = max(inventory.gpus, key=lambda gpu: (not gpu.is_slice, gpu.compute_capability))
    return [gpu for gpu in inventory.gpus if gpu.name == best.name]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE.parents[1] / "harness-results/check-gpu")
    out, gpus, began, failures = parser.parse_args().out, usable_gpus(), time.monotonic(), 0
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as signals:
        checks = Checks(gpus, out, Path(signals))
        for check in CHECKS:
            try:
                word, said = "ok", check(checks)
            except Failed as problem:
                word, said, failures = "FAILED", str(problem), failures + 1
            finally:
                for process in checks.started:
                    process.terminate()
                    process.wait()
            title = check.__name__.replace("_", " ")
            print(f"{word:7}{title:20}{said.splitlines()[0][:160]}", flush=True)
    seconds = time.monotonic() - began
    print(f"{len(CHECKS) - failures} of {len(CHECKS)} passed in {seconds:.0f} s. Logs: {out}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
