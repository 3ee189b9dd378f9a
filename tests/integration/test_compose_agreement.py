"""The harness reads a Compose file as real `docker compose config` does."""

import json
import os
import random
import shutil
import subprocess

import pytest
from support.needs import need_command
from support.project import DATA, REPOSITORY

from harness.config.compose import read_compose

OUTER = {"FROM_SHELL": "shell", "BOTH": "shell wins", "EMPTY": ""}


def as_compose_reads(path):
    need_command("docker", "compose", "version")
    environment = {
        **{k: os.environ[k] for k in ("PATH", "HOME", "DOCKER_CONFIG") if k in os.environ},
        **OUTER,
    }
    argv = ["docker", "compose", "-f", path, "--profile", "*", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(argv, env=environment))["services"]

    def values(mapping):
        return {k: v.replace("$$", "$") for k, v in (mapping or {}).items() if v is not None}

    def context(build):
        return build and os.path.join(build["context"], build["dockerfile"])

    return {
        name: {
            "args": values(service.get("build", {}).get("args")),
            "environment": values(service.get("environment")),
            "labels": values(service.get("labels")),
            "profiles": sorted(service.get("profiles", [])),
            "dockerfile": context(service.get("build")),
            "shm_size": int(service.get("shm_size", 0)),
            "cap_add": service.get("cap_add", []),
            "network_mode": service.get("network_mode"),
        }
        for name, service in services.items()
        if not name.endswith("-base")
    }


def as_we_read(path):
    return {
        cell.name: {
            "args": cell.args,
            "environment": cell.environment,
            "labels": cell.labels,
            "profiles": sorted(cell.profiles),
            "dockerfile": cell.build and str(cell.build.dockerfile),
            "shm_size": cell.container.shm_size or 0,
            "cap_add": list(cell.container.cap_add),
            "network_mode": cell.container.network_mode,
        }
        for cell in read_compose(path, OUTER).cells
    }


def test_the_shipped_matrix():
    path = REPOSITORY / "docker-compose.test.yml"
    assert as_we_read(path) == as_compose_reads(path)


def test_every_form_in_the_documented_subset(tmp_path):
    shutil.copytree(DATA / "compose", tmp_path, dirs_exist_ok=True)
    (tmp_path / "dotenv").rename(tmp_path / ".env")
    assert as_we_read(tmp_path / "compose.yml") == as_compose_reads(tmp_path / "compose.yml")


def template(rng, depth=0):
    name = rng.choice(["FROM_SHELL", "EMPTY", "UNSET"])
    if depth < 2 and rng.random() < 0.5:
        return f"${{{name}{rng.choice([':-', '-', ':+', '+'])}{template(rng, depth + 1)}}}"
    return rng.choice([f"${name}", f"${{{name}}}x", "$$", "a b", "3.10", "=", ""])


@pytest.mark.parametrize("seed", range(3))
def test_random_families_of_services(tmp_path, seed):
    rng, services = random.Random(seed), {}

    def variables():
        # No two values are equal: docs/reference/compose.md says what Compose makes of that.
        chosen = {
            name: f"{template(rng)}{template(rng)}.{len(services)}"
            for name in rng.sample("ABCDE", 2)
        }
        return chosen if rng.random() < 0.5 else [f"{k}={v}" for k, v in chosen.items()] + ["BOTH"]

    for number in range(40):
        service = {"build": {"context": ".", "args": variables()}, "environment": variables()}
        if services and rng.random() < 0.8:
            service["extends"] = rng.choice(list(services))
        if rng.random() < 0.3:
            service["profiles"] = [rng.choice(["one", "two"])]
        services[f"s{number}"] = service
    path = tmp_path / "compose.yml"
    path.write_text(json.dumps({"services": services}))
    assert as_we_read(path) == as_compose_reads(path)
