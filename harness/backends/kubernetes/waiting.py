"""Why a Job's pods do not run yet, and how long that is worth waiting for."""

import time

from harness.backends.kubernetes import admission, kueue, nodes, statuses
from harness.backends.kubernetes.api import Api, Object
from harness.util.errors import InfrastructureError

# An operator takes this long to add a Secret or a queue.
_OPERATOR_SECONDS = 20
# An autoscaler may decline at first, and then make a new pool.
_DECLINED_SECONDS = 120


class Obstacles:
    """Explains the wait of one Job, at each poll until its pods run.

    It remembers since when each obstacle has stood, and raises once one has outlasted the time in
    which the cluster would have repaired it. Only the queue's timeout ends any other wait.
    """

    def __init__(self, api: Api, manifest: Object, repair_seconds: int) -> None:
        self._api = api
        self._name = manifest["metadata"]["name"]
        self._size = manifest["spec"]["completions"]
        self._repair_seconds = repair_seconds
        self._since: dict[str, float] = {}

    def why_suspended(self, job_uid: str) -> str:
        reason = kueue.why_suspended(self._api, job_uid)
        if not reason:
            return "it is suspended until its queue admits it"
        if kueue.is_final(reason) and self._has_lasted(reason, _OPERATOR_SECONDS):
            raise InfrastructureError(f"Kueue can never admit Job {self._name}: {reason}")
        return f"Kueue holds it back: {reason}"

    def why_no_pods(self) -> str:
        refusal = statuses.refusal_to_create(self._events(self._name))
        if not refusal:
            return "its pods are being made"
        message = admission.without_pod_name(refusal)
        if statuses.is_rejection(refusal) and not admission.may_pass(refusal, self._size):
            raise InfrastructureError(f"Kubernetes can never run Job {self._name}: {message}")
        return message

    def why_not_running(self, pods: list[Object]) -> str:
        waiting = [pod for pod in pods if not statuses.is_running(pod)]
        if unplaced := [pod for pod in waiting if "nodeName" not in pod["spec"]]:
            return self._why_unplaced(unplaced)
        reasons = [self._why_not_started(pod) for pod in waiting]
        return reasons[0] if reasons else statuses.why_waiting(pods[0])

    def _why_unplaced(self, pods: list[Object]) -> str:
        unfit = next((pod for pod in pods if statuses.fits_too_few_nodes(pod, self._size)), None)
        reason = statuses.why_waiting(unfit or pods[0]).rstrip(".")
        if not unfit:
            self._since.pop("no room", None)
            return reason
        events = []
        # An autoscaler tells only the pods for which it has acted.
        for pod in pods:
            events += self._events(pod["metadata"]["name"])
        answer = statuses.autoscaler_answer(events)
        if coming := self._what_is_coming(unfit, answer):
            self._since.pop("no room", None)
            return f"{coming}. {reason}"
        seconds = self._repair_seconds
        if answer:
            reason += f". {answer}"
            if statuses.rules_out_new_nodes(answer) and not statuses.meets_a_taint(unfit):
                seconds = min(seconds, _DECLINED_SECONDS)
        if self._has_lasted("no room", seconds):
            advice = ""
            if seconds == self._repair_seconds:
                advice = ". If nodes take longer to come, raise `repair_seconds`"
            raise InfrastructureError(
                f"Kubernetes has had no room for Job {self._name} for {seconds} s, even on idle "
                f"nodes. {reason}{advice}"
            )
        return f"too few nodes fit it, and one has {seconds} s to join or come back. {reason}"

    def _what_is_coming(self, pod: Object, answer: str) -> str | None:
        if statuses.is_scaling_up(answer):
            return f"a node is being added ({answer})"
        # From Kubernetes 1.34, the scheduler does not say which taint a node has.
        known = nodes.visible_nodes(self._api) if statuses.meets_a_taint(pod) else None
        if known and (names := nodes.awaited(known, pod["spec"], self._size)):
            return f"a node that fits it is out of service ({', '.join(names)})"
        return None

    def _why_not_started(self, pod: Object) -> str:
        name = pod["metadata"]["name"]
        if failure := statuses.failure_to_start(pod):
            is_final = not statuses.is_worth_retrying(failure)
            if is_final or self._has_lasted(name, self._repair_seconds):
                raise InfrastructureError(f"Pod {name} cannot start: {failure}")
            return f"its node will try again. {failure}"
        # Only its events say why else a pod that has a node does not start.
        warning = statuses.last_warning(self._events(name))
        if not warning:
            return statuses.why_waiting(pod)
        if statuses.lacks_a_volume(warning) and self._has_lasted(warning, _OPERATOR_SECONDS):
            raise InfrastructureError(f"Pod {name} cannot start: {warning}")
        return warning

    def _has_lasted(self, obstacle: str, seconds: float) -> bool:
        now = time.monotonic()
        return now - self._since.setdefault(obstacle, now) >= seconds

    def _events(self, name: str) -> list[Object]:
        return self._api.list("events", fieldSelector=f"involvedObject.name={name}")
