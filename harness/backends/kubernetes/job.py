"""One Indexed Job, from its creation to its removal, and the connections to its pods."""

import contextlib
import json
import threading
import time
from collections.abc import Callable

from websocket import ABNF, WebSocket, WebSocketException

from harness.agent.server.server import ATTACH_SCRIPT
from harness.backends.cluster.allocation import QUIET_SECONDS, SILENCE_SECONDS
from harness.backends.cluster.backend import QueueWait
from harness.backends.kubernetes import admission, statuses
from harness.backends.kubernetes.api import Api, Object, Refusal, Unreachable
from harness.backends.kubernetes.manifest import (
    CONTAINER,
    HOME,
    JOB_LABEL,
    RENEW_SECONDS,
    deadline_after,
)
from harness.backends.kubernetes.waiting import Obstacles
from harness.backends.protocol import Node, NodeLost
from harness.backends.server import ServerClient
from harness.config.clusters import Kubernetes
from harness.util.concurrency import Cancel
from harness.util.errors import InfrastructureError
from harness.util.text import name_nodes

_NOT_FOUND = 404
_ALREADY_EXISTS = 409
_ENTRYPOINT_SECONDS = 300
_LONGEST_POLL_SECONDS = 3
_STDIN = b"\0"
_STDOUT = b"\1"
_FRAME_BYTES = 1 << 16


class _Pod:
    """A pod that has started. A thread keeps us connected to its node server."""

    def __init__(self, api: Api, found: Object) -> None:
        self.server = ServerClient()
        self.since = time.monotonic()
        self.name = found["metadata"]["name"]
        self.uid = found["metadata"]["uid"]
        self.host = found["spec"]["nodeName"]
        self.address = found["status"]["podIP"]
        # Why the last connection ended, and whether that was for want of a permission.
        self.last_error = ""
        self.refusal = ""
        self.is_closed = False
        threading.Thread(target=self._stay_connected, args=(api,), daemon=True).start()

    def _stay_connected(self, api: Api) -> None:
        while not self.is_closed:
            try:
                with api.executing(
                    self.name, CONTAINER, ["sh", f"{HOME}/{ATTACH_SCRIPT}"]
                ) as connection:
                    self.server.link.carry(
                        lambda: self._read(connection), lambda data: _write(connection, data)
                    )
            except Refusal as refusal:
                self.refusal = str(refusal)
            except OSError as error:
                self.last_error = str(error)
            time.sleep(0.2 if self.server.silence < QUIET_SECONDS else 1)

    def _read(self, connection: WebSocket) -> bytes:
        while True:
            kind, frame = connection.recv_data()
            if kind == ABNF.OPCODE_CLOSE:
                return b""
            if frame[:1] == _STDOUT and frame[1:]:
                return bytes(frame[1:])
            with contextlib.suppress(ValueError):
                # The last frame has the command's status.
                self.last_error = json.loads(frame[1:]).get("message", "")


def _write(connection: WebSocket, data: bytes) -> None:
    try:
        for start in range(0, len(data), _FRAME_BYTES):
            connection.send_binary(_STDIN + data[start : start + _FRAME_BYTES])
    except (WebSocketException, OSError) as error:
        # Half a frame may have gone, so the reader has to give this connection up too.
        with contextlib.suppress(OSError):
            connection.abort()  # type: ignore[no-untyped-call]
        raise ConnectionError from error


class IndexedJob:
    """One Job on the cluster. Call `start`, then `find_loss` often, and always `remove`.

    The Job has a deadline that only those calls renew, so the cluster ends it if the harness dies.
    """

    def __init__(self, api: Api, settings: Kubernetes, manifest: Object, cancel: Cancel) -> None:
        self._api = api
        self._settings = settings
        self._manifest = manifest
        self._cancel = cancel
        self._name = manifest["metadata"]["name"]
        self._size = manifest["spec"]["completions"]
        self._pods: dict[int, _Pod] = {}
        self._created = self._renewed = self._answered = time.monotonic()
        self._obstacles = Obstacles(api, manifest, settings.repair_seconds)
        self._uid = ""
        self._is_created = self._is_suspended = False

    def start(self, wait: QueueWait, on_placed: Callable[[], None]) -> dict[Node, ServerClient]:
        """Create the Job, and wait for its servers. `on_placed` is called once all have nodes."""
        while True:
            try:
                reason = self._advance(on_placed)
            except Unreachable as error:
                self._raise_if_unreachable_too_long(error)
                reason = "the API server does not answer"
            if reason is None:
                break
            seconds = min(0.1 + wait.seconds / 20, _LONGEST_POLL_SECONDS)
            wait.pause(f"Kubernetes Job {self._name}: {reason}", seconds)
        pods = [self._pods[index] for index in range(self._size)]
        if len({pod.host for pod in pods}) < len(pods):
            raise InfrastructureError(
                f"The pods of Job {self._name} share a node. Take `nodeName` out of the patch"
            )
        return {Node(name=pod.host, address=pod.address): pod.server for pod in pods}

    def find_loss(self) -> str | None:
        """Keep the Job alive, and name any node that is lost. Call it often."""
        quiet = [pod for pod in self._pods.values() if pod.server.silence > QUIET_SECONDS]
        try:
            self._renew()
            found = {pod["metadata"]["uid"]: pod for pod in self._list_pods()} if quiet else {}
        except Unreachable as error:
            # The connections to the pods may work though a new one does not.
            if quiet:
                self._raise_if_unreachable_too_long(error)
            return None
        lost = []
        reasons = []
        for pod in quiet:
            if why := self._why_lost(pod, found.get(pod.uid)):
                lost.append(pod.host)
                reasons.append(why)
        if lost:
            return f"Lost {name_nodes(lost)}: {reasons[0]}"
        if quiet:
            time.sleep(1)
        return None

    def remove(self) -> None:
        """If this fails, the Job's deadline removes it."""
        for pod in self._pods.values():
            pod.is_closed = True
        api = self._api
        began = time.monotonic()
        while time.monotonic() < began + (1 if self._cancel.requested else RENEW_SECONDS):
            try:
                self._delete(api.path("jobs", self._name), propagationPolicy="Background")
                self._await_no_pods(began + (1.5 if self._cancel.requested else 8))
                return
            except Unreachable:
                time.sleep(0.5)
            except Refusal:
                return

    def _await_no_pods(self, deadline: float) -> None:
        """A dead node never confirms that its pod has ended, so that one is removed by force."""
        dead = {pod.uid for pod in self._pods.values() if pod.server.silence > SILENCE_SECONDS}
        while (left := self._list_pods()) and time.monotonic() < deadline + 0.5:
            for pod in left:
                if pod["metadata"]["uid"] in dead or time.monotonic() > deadline:
                    path = self._api.path("pods", pod["metadata"]["name"])
                    self._delete(path, gracePeriodSeconds=0)
            time.sleep(0.15)

    def _delete(self, path: str, **options: object) -> None:
        try:
            self._api.call("DELETE", path, None, **options)
        except Refusal as refusal:
            if refusal.status != _NOT_FOUND:
                raise

    def _advance(self, on_placed: Callable[[], None]) -> str | None:
        """Return why the Job is not ready yet."""
        if refusal := self._create():
            return refusal
        self._renew()
        pods = self._list_pods()
        if sum("nodeName" in pod["spec"] for pod in pods) >= self._size or self._is_suspended:
            on_placed()
        for pod in pods:
            self._follow(pod)
        present = {pod["metadata"]["uid"] for pod in pods}
        if gone := [pod.host for pod in self._pods.values() if pod.uid not in present]:
            raise NodeLost(f"Lost {name_nodes(gone)}: its pod was deleted")
        if sum(pod.server.has_greeted() for pod in self._pods.values()) == self._size:
            return None
        if len(pods) >= self._size:
            return self._obstacles.why_not_running(pods)
        if self._is_suspended:
            return self._obstacles.why_suspended(self._uid)
        return self._obstacles.why_no_pods()

    def _create(self) -> str | None:
        """Return why the cluster does not take the Job yet."""
        if self._is_created:
            return None
        api = self._api
        manifest = admission.admissible(api, self._manifest)
        try:
            self._accept(api.call("POST", api.path("jobs"), manifest, fieldValidation="Strict"))
        except Refusal as refusal:
            if admission.may_pass(str(refusal), 1):
                self._created = self._answered = time.monotonic()
                return str(refusal)
            # The answer to an earlier try was lost.
            if refusal.status != _ALREADY_EXISTS:
                raise
        self._is_created = True
        return None

    def _renew(self) -> None:
        now = time.monotonic()
        if now > self._renewed + RENEW_SECONDS:
            deadline = deadline_after(now - self._created, self._settings)
            patch = {"spec": {"activeDeadlineSeconds": deadline}}
            self._accept(self._api.call("PATCH", self._api.path("jobs", self._name), patch))

    def _accept(self, job: Object) -> None:
        self._renewed = self._answered = time.monotonic()
        self._uid = job["metadata"]["uid"]
        self._is_suspended = bool(job["spec"].get("suspend"))
        for condition in job.get("status", {}).get("conditions", ()):
            has_failed = condition["type"] == "Failed" and condition["status"] == "True"
            if has_failed and not self._pods:
                message = condition.get("message")
                raise InfrastructureError(f"Job {self._name} has failed: {message}")

    def _list_pods(self) -> list[Object]:
        pods = self._api.list("pods", labelSelector=f"{JOB_LABEL}={self._name}")
        self._answered = time.monotonic()
        return pods

    def _raise_if_unreachable_too_long(self, error: Unreachable) -> None:
        """Raise once the API server has been gone for longer than the pods wait for us."""
        heard = min((pod.server.link.last_heard or 0 for pod in self._pods.values()), default=0)
        if time.monotonic() > max(self._answered, heard) + self._settings.reconnect_seconds:
            raise InfrastructureError(f"{error}. Waited {self._settings.reconnect_seconds} s")

    def _follow(self, found: Object) -> None:
        name = found["metadata"]["name"]
        index = statuses.index_of(found)
        if why := statuses.why_taken_away(found):
            raise NodeLost(f"Lost {found['spec'].get('nodeName', name)}: {why}")
        if why := statuses.why_ended(found):
            raise InfrastructureError(f"Pod {name} cannot start: {why}")
        if index not in self._pods and statuses.is_running(found) and "podIP" in found["status"]:
            self._pods[index] = _Pod(self._api, found)
        if (pod := self._pods.get(index)) and not pod.server.has_greeted():
            is_late = time.monotonic() > pod.since + _ENTRYPOINT_SECONDS
            if pod.refusal or is_late:
                raise InfrastructureError(
                    f"Cannot enter pod {name}. {pod.refusal or pod.last_error}"
                )

    def _why_lost(self, pod: _Pod, found: Object | None) -> str | None:
        why = statuses.why_ended(found) if found else "its pod was deleted"
        if why:
            return f"{why} ({pod.name})"
        # A pod on a dead node shows as running for minutes. Our own outage does not count.
        if min(pod.server.silence, time.monotonic() - self._api.last_failure) > SILENCE_SECONDS:
            error = pod.refusal or pod.last_error
            detail = f" ({error})" if error else ""
            return f"no word from pod {pod.name} for {SILENCE_SECONDS} s{detail}"
        return None
