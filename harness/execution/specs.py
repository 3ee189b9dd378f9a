"""What the agent is told for each of a job's launches."""

import os
import re
from dataclasses import dataclass, replace
from itertools import chain

from harness.agent.layout import PROCESS_INDEX_PLACEHOLDER, RANK_PLACEHOLDER
from harness.agent.spec import AttemptSpec, OutputSpec, PytestSpec, lies_in
from harness.config.suite import Suite
from harness.execution.context import Context
from harness.execution.schedule import Launch, Policy
from harness.execution.survey import COLLECT_ONLY, only_lists
from harness.pins.loaded import gpu_library_files
from harness.plan.jobs import Job
from harness.plan.order import RunOrder, files_of
from harness.results.names import SETUP, selector_of
from harness.sources.workload import Target, Workload, files_asked_for

# After a dollar sign it is a shell's variable.
_RANK = re.compile(rf"(?<!\$){re.escape(RANK_PLACEHOLDER)}")


@dataclass(frozen=True)
class Specs:
    job: Job
    context: Context
    workload: Workload
    policy: Policy
    workers: int | None
    # Under --repeat, counted from 0.
    repetition: int = 0

    def of_setup(self, nodes: list[str], pinned: list[str] | None) -> AttemptSpec:
        suite = self.job.suite
        return AttemptSpec(
            suite.startup_seconds,
            suite.startup_seconds,
            suite.grace,
            script=suite.setup,
            script_name=SETUP,
            setup_of=suite.paths,
            pinned=pinned,
            cwd=suite.cwd,
            artifacts=suite.artifacts,
            pdb=self.context.request.pdb,
            nodes=nodes,
        )

    def of_launch(self, launch: Launch, nodes: list[str], pinned: list[str] | None) -> AttemptSpec:
        job = self.job
        suite = job.suite
        request = self.context.request
        target = launch.target
        workers = None if target.ranks or request.pdb or only_lists(job) else self.workers
        if workers and launch.only:
            workers = 1 if launch.order or job.after else min(workers, len(launch.only))
        return AttemptSpec(
            timeout=suite.timeout,
            startup_timeout=suite.startup_seconds,
            grace=suite.grace,
            ranks=target.ranks or suite.ranks,
            launcher=job.launcher,
            workers=workers,
            wrapper=suite.wrapper,
            services=[(service.command, service.port) for service in suite.services],
            cwd=suite.cwd,
            # A script without ranks may start its own, which must not share a seed.
            hash_seed=self._hash_seed if suite.ranks or not target.script else None,
            pytest=self._pytest_spec(launch, has_workers=bool(workers)),
            script=self._command_of(target.script),
            junit=suite.junit,
            script_name=target.title if target.script else None,
            # A known failure among the earlier tests must not end a replay.
            exit_first=request.exit_first and not (launch.order or job.after),
            pdb=request.pdb,
            output=OutputSpec(suite.must_print, suite.must_not_print, suite.measure),
            verify=_recorded_for(suite),
            checks=suite.verify,
            local_weights=suite.local_weights,
            artifacts=suite.artifacts,
            pinned=pinned,
            gpu_libraries=gpu_library_files(job.cell),
            # A test's `parallel` marker may ask for fewer ranks than there are nodes.
            nodes=nodes[: target.ranks],
        )

    def of_survey(self, nodes: list[str]) -> AttemptSpec:
        paths = self._suite_paths()
        launch = Launch(Target(self.job.suite_name, paths), "first", self.job.tests or None)
        spec = self.of_launch(launch, nodes, pinned=None)
        args = [*spec.pytest.args, COLLECT_ONLY]
        pytest = replace(spec.pytest, args=args, isolation="job", is_survey=True)
        return replace(spec, pytest=pytest, pdb=False, artifacts=[], verify=[], checks=[])

    @property
    def _hash_seed(self) -> int | None:
        """With one seed for all repetitions, the order of a set would never vary."""
        seed = self.job.hash_seed
        return seed and seed + self.repetition * (self.job.suite.ranks or 1)

    def _suite_paths(self) -> list[str]:
        return list(chain.from_iterable(target.paths for target in self.workload.targets))

    def _command_of(self, script: list[str] | None) -> list[str] | None:
        """Other commands keep their text, in which the placeholder may be Python's own."""
        if not (script and any(RANK_PLACEHOLDER in glob for glob in self.job.suite.junit)):
            return script
        return [_RANK.sub(PROCESS_INDEX_PLACEHOLDER, word) for word in script]

    def _pytest_spec(self, launch: Launch, has_workers: bool) -> PytestSpec:
        job = self.job
        target = launch.target
        ignored = [
            f"--ignore={os.path.relpath(name, job.suite.cwd)}" for name in launch.fatal_imports
        ]
        spec = PytestSpec(
            paths=[path for path in target.paths if path not in launch.fatal_imports],
            args=[*job.suite.pytest_args, *job.pytest_options, *ignored],
            has_own_options=bool(job.pytest_options),
            keyword=job.keyword,
            only=None if launch.only is None else list(launch.only),
            files=files_asked_for(job),
            first=list(self.policy.first),
            isolation=self.policy.isolation,
            only_file=target.file,
            done_files=list(launch.done_files),
            # These tests were this shard's when their file was first collected.
            shard=None if target.ranks else job.shard,
            dealt=launch.dealt,
            file_seconds=dict(self.policy.file_seconds) if has_workers else {},
            suite_paths=self._suite_paths(),
        )
        if launch.order:
            return self._as_replay(spec, launch.order)
        if launch.is_alone:
            return replace(spec, files=files_of(launch.only or ()), shard=None)
        if job.after:
            return replace(spec, order=[*job.after, *(launch.only or ())])
        return spec

    def _as_replay(self, spec: PytestSpec, order: RunOrder) -> PytestSpec:
        """Import the same files again, though `--failed` or a selection has left some out."""
        tests = [selector_of(test) or test for test in order.tests]
        files = [*order.files, *files_of(tests)]
        spec = replace(spec, order=tests, files=files, keyword=None, shard=None)
        if self.policy.isolation != "job":
            return spec
        known = [*spec.paths, *self.workload.left_out]
        paths: dict[str, None] = {}
        for file in files:
            paths.update(dict.fromkeys(path for path in known if lies_in(file, path)))
        return replace(spec, paths=list(paths))


def _recorded_for(suite: Suite) -> list[str]:
    recorded = []
    if "replicas" in suite.verify or "one-rank" in suite.verify or suite.reference_cell:
        recorded.append("steps")
    if "collectives" in suite.verify:
        recorded.append("collectives")
    return recorded
