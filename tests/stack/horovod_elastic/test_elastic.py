"""Horovod's elastic mode loses a worker on purpose, and training goes on without it."""

import json
import subprocess
import sys
from pathlib import Path

# Imported so that the harness compares the loaded versions with the pins.
import horovod.tensorflow as hvd
import pytest

# Horovod drops the whole host of a failed worker, so this machine goes by two names.
HOSTS = "#!/bin/sh\necho localhost:2\necho 127.0.0.1:1\n"


def test_training_goes_on_after_a_worker_is_lost(tmp_path):
    assert hvd.gloo_built(), "Elastic mode needs a Horovod with Gloo"
    discovery = tmp_path / "hosts.sh"
    discovery.write_text(HOSTS)
    discovery.chmod(0o755)
    launch = ["horovodrun", "-np", "3", "--min-np", "2", "--network-interface", "lo"]
    script = [sys.executable, Path(__file__).with_name("train.py"), tmp_path]
    status = subprocess.call([*launch, "--host-discovery-script", discovery, *script])

    assert status == 0, "Training did not survive the loss of a worker"
    records = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("rank-*.json"))]
    assert [record["sizes"] for record in records] == [[3] * 5 + [2] * 7] * 2
    # Each of the 12 steps closes a quarter of the gap to 3, if none was lost or half done.
    expected = pytest.approx(3 * (1 - 0.75**12), abs=1e-3)
    assert [record["weight"] for record in records] == [expected] * 2
