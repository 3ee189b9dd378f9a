"""Which waits on Kubernetes will end, by the words of its scheduler and its controllers."""

import pytest

from harness.backends.kubernetes.statuses import (
    fits_too_few_nodes,
    is_worth_retrying,
    lacks_a_volume,
    last_warning,
)

UNFIT = " preemption: 0/4 nodes are available: {} Preemption is not helpful for scheduling."


@pytest.mark.parametrize(
    ("message", "nodes", "is_hopeless"),
    [
        ("4 Insufficient nvidia.com/gpu." + UNFIT.format(4), 1, True),
        ("4 Insufficient nvidia.com/gpu." + UNFIT.format(3), 1, False),
        ("4 Insufficient nvidia.com/gpu. preemption: 4 No preemption victims found.", 2, False),
        ("4 node(s) didn't match pod anti-affinity rules.", 5, True),
        ("1 node(s) didn't match pod anti-affinity rules, 3 Insufficient cpu.", 4, False),
        ("1 node(s) didn't match pod anti-affinity rules, 3 other." + UNFIT.format(3), 2, True),
        ("4 had untolerated taint {node.kubernetes.io/unreachable: }." + UNFIT.format(4), 1, False),
    ],
)
def test_a_busy_cluster_is_told_from_one_that_is_too_small(message, nodes, is_hopeless):
    condition = {
        "type": "PodScheduled",
        "status": "False",
        "message": f"0/4 nodes are available: {message}",
    }
    assert fits_too_few_nodes({"status": {"conditions": [condition]}}, nodes) == is_hopeless


@pytest.mark.parametrize(
    ("failure", "is_retried"),
    [
        ("ErrImagePull: failed to copy: read tcp: connection reset by peer", True),
        ("ErrImagePull: 429 Too Many Requests - Server message: toomanyrequests", True),
        ('ImagePullBackOff: Back-off pulling image "cells:403"', True),
        ("CreateContainerError: context deadline exceeded", True),
        ("CreateContainerConfigError: failed to sync secret cache: timed out waiting", True),
        ('CreateContainerConfigError: secret "typo" not found', False),
        ('ErrImagePull: failed to resolve reference "cells:a": cells:a: not found', False),
        ("ErrImagePull: pull access denied, repository does not exist", False),
        ("ErrImagePull: failed to fetch anonymous token: 401 Unauthorized", False),
        ("InvalidImageName: Failed to apply default image tag", False),
    ],
)
def test_a_registry_s_hiccup_is_told_from_its_answer(failure, is_retried):
    assert is_worth_retrying(failure) == is_retried


def test_a_missing_secret_is_found_among_a_pod_s_events():
    reasons = {"FailedMount": 'secret "typo" not found', "FailedScheduling": "0/2 nodes"}
    events = [
        {"type": "Warning", "reason": reason, "message": message}
        for reason, message in reasons.items()
    ]
    assert lacks_a_volume(last_warning(events))
    assert not lacks_a_volume("FailedMount: timed out waiting for the condition")
