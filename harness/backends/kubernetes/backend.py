"""The Kubernetes backend."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import yaml

from harness.agent.layout import VISIBLE_GPUS_VARIABLE
from harness.backends.cluster.allocation import ClusterAllocation, after_entrypoint
from harness.backends.cluster.backend import ClusterBackend, QueueWait
from harness.backends.kubernetes import admission, kueue, nodes
from harness.backends.kubernetes.api import Api, Object, Refusal, Unreachable
from harness.backends.kubernetes.job import IndexedJob
from harness.backends.kubernetes.manifest import job_manifest, mount_paths, restricted
from harness.backends.kubernetes.permissions import check_permissions
from harness.backends.protocol import Allocation, Command, Node, Resources
from harness.backends.server import ServerClient
from harness.builders.checks import Check
from harness.builders.protocol import Prepared
from harness.config.cell import Cell
from harness.config.clusters import Kubernetes
from harness.pins.pinned import find_pin
from harness.plan.jobs import Job
from harness.plan.request import RunRequest
from harness.sources.volumes import volumes_among_files
from harness.util.concurrency import Cancel
from harness.util.errors import ConfigError, Misconfigured, Unavailable
from harness.util.leftovers import OWNER_LABEL, is_abandoned
from harness.util.processes import relay
from harness.util.text import count_of


class KubernetesBackend(ClusterBackend):
    """Creates an Indexed Job for each job. It connects to the API server on first use."""

    name = "kubernetes"
    # A request is no limit, so ranks still get whole cores where those are idle.
    _half_cores_for_a_rank = 1

    def __init__(
        self, settings: Kubernetes, environ: Mapping[str, str], request: RunRequest, cancel: Cancel
    ) -> None:
        super().__init__(settings, request, cancel)
        self._settings = settings
        self._environ = environ
        # The scheduler places pods one by one, so two Jobs could each get half of what they need.
        self._placing = threading.Semaphore()

    @cached_property
    def _api(self) -> Api:
        return Api(self._settings, self._environ)

    @cached_property
    def _nodes(self) -> list[Object] | None:
        return nodes.visible_nodes(self._api)

    def why_not_runnable(self, job: Job) -> Unavailable | None:
        wanted = job.cell.container
        mounted = mount_paths(self._settings)
        if not all(map(str.isdecimal, (wanted.user or "0").split(":"))):
            return Misconfigured(
                f"Kubernetes takes a user only as a number, and the cell has {wanted.user}"
            )
        for volume in wanted.volumes:
            if volume.target not in mounted:
                return Unavailable(
                    f"`pod_template_patch` under [kubernetes] mounts nothing at {volume.target}"
                )
        return super().why_not_runnable(job)

    def warnings(self, job: Job) -> Sequence[str]:
        keys = ("ulimits", "security_opt", "ipc", "runtime")
        unused = ", ".join(f"`{key}`" for key in keys if getattr(job.cell.container, key))
        messages = [f"its pods run without its {unused}."] if unused else []
        if _may_compile_kernels(job.cell) and not self._settings.cuda_cache_claim:
            messages.append(
                "on an H100, its TensorFlow compiles its kernels in every pod, for up to 30 "
                "minutes. To keep them, set `cuda_cache_claim` under [kubernetes]."
            )
        return [f"{job.cell.name}: {message}" for message in messages]

    def submission(self, prepared: Prepared, resources: Resources) -> str:
        manifest = job_manifest(self._settings, prepared, resources, is_for_show=True)
        try:
            manifest = admission.admissible(self._api, manifest)
        except (ConfigError, Unreachable):
            # With no cluster to ask, show the form that any would admit.
            manifest = restricted(manifest)
        if self._settings.namespace:
            manifest["metadata"]["namespace"] = self._settings.namespace
        return yaml.safe_dump(manifest, sort_keys=False, explicit_start=True).rstrip("\n")

    def checks(self) -> Iterator[Check]:
        try:
            version = self._api.call("GET", "/version")["gitVersion"]
            yield Check("API server", "ok", f"{version} at {self._api.server}")
            yield check_permissions(self._api)
        except (Unreachable, Refusal) as error:
            yield Check("API server", "missing", str(error))
            return
        if self._nodes is None:
            yield Check("nodes", "warning", "we may not list them, so only a run shows what fits")
        elif nodes.may_grow(self._nodes):
            count = count_of(len(self._nodes), "node")
            yield Check("nodes", "ok", f"{count} in a cloud, which may add those that a job needs")
        else:
            yield Check("nodes", "ok", count_of(len(self._nodes), "node"))

    def why_never(self, prepared: Prepared, resources: Resources) -> str | None:
        api = self._api
        try:
            manifest = admission.admissible(api, job_manifest(self._settings, prepared, resources))
            return admission.why_refused(api, manifest) or kueue.why_never_admitted(api, manifest)
        except Unreachable:
            # The job waits for the API server, or for a webhook that is down.
            return None

    def why_no_room(self, prepared: Prepared, resources: Resources) -> str | None:
        if self._nodes is None or nodes.may_grow(self._nodes):
            return None
        manifest = job_manifest(self._settings, prepared, resources)
        pod = admission.pod_as_admitted(self._api, admission.admissible(self._api, manifest))
        return nodes.shortage(self._nodes, pod, resources.nodes)

    def clear_leftovers(self) -> int:
        ours = (job["metadata"] for job in self._api.list("jobs", labelSelector=OWNER_LABEL))
        names = [job["name"] for job in ours if is_abandoned(job["labels"][OWNER_LABEL])]
        for name in names:
            with contextlib.suppress(Refusal):
                self._api.call(
                    "DELETE", self._api.path("jobs", name), propagationPolicy="Background"
                )
        return len(names)

    @contextlib.contextmanager
    def _hold(
        self, prepared: Prepared, resources: Resources, wait: QueueWait
    ) -> Iterator[Allocation]:
        volumes = volumes_among_files(prepared.cell)
        links = {place: volume.target for place, volume in volumes.items()}
        manifest = job_manifest(self._settings, prepared, resources)

        def variables(given: Mapping[str, str]) -> dict[str, str]:
            chosen = after_entrypoint(prepared.cell, given)
            # pod.sh has chosen the GPUs, and put GKE's driver on the path that this would replace.
            chosen.pop(VISIBLE_GPUS_VARIABLE, None)
            if resources.gpus and "LD_LIBRARY_PATH" in chosen:
                folders = filter(None, [chosen["LD_LIBRARY_PATH"], "/usr/local/nvidia/lib64"])
                chosen["LD_LIBRARY_PATH"] = ":".join(folders)
            return chosen

        with contextlib.ExitStack() as cleanup:
            placing = cleanup.enter_context(contextlib.ExitStack())
            if resources.nodes > 1:
                while not self._placing.acquire(blocking=False):
                    wait.pause("the pods of another job are being placed", 0.1)
                placing.callback(self._placing.release)
            job = IndexedJob(self._api, self._settings, manifest, self._cancel)
            cleanup.callback(job.remove)
            servers = job.start(wait, placing.close)
            allocation = ClusterAllocation(
                servers,
                self._settings.reconnect_seconds,
                self._cancel,
                variables,
                links,
                prepared.cell,
                is_in_a_container=True,
            )
            cleanup.enter_context(allocation).watch(job.find_loss)
            if resources.nodes > 1:
                self._introduce(allocation, servers)
            yield allocation

    def _introduce(
        self, allocation: ClusterAllocation, servers: Mapping[Node, ServerClient]
    ) -> None:
        """Let the pods find each other by host name, as hosts do, if they may write that file."""
        lines = "".join(f"{node.address} {server.host_name}\n" for node, server in servers.items())
        command = Command(["sh", "-c", 'printf %s "$0" >>/etc/hosts; true', lines])
        for handle in [allocation.start(node, command) for node in servers]:
            relay(handle.read, lambda _output: None, self._cancel)
            handle.stop()


def _may_compile_kernels(cell: Cell) -> bool:
    """As the rule tensorflow-hopper, which needs to know the GPU."""
    pin = find_pin(cell, "tensorflow")
    return bool(cell.gpu and pin and pin.version and pin.version.release < (2, 16))
