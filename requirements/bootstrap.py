"""Set up a virtualenv with whatever Python the machine has: bootstrap.py VENV [PINS].

Without PINS it makes the virtualenv and puts uv in it. With them it installs the harness.
If the variable WHEELS names a folder, everything comes from there and no network is used.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).parent
OLDEST = (3, 10)


def offline() -> "list[str]":
    if not (wheels := os.environ.get("WHEELS")):
        return []
    if not any(Path(wheels).glob("uv-*.whl")):
        sys.exit(f"{wheels} lacks the harness's wheels. Fill it with: make wheels WHEELS=DIR")
    return ["--no-index", "--find-links", str(Path(wheels).absolute())]


def create(home: Path) -> None:
    if sys.version_info < OLDEST:
        newer = (shutil.which(f"python3.{minor}") for minor in range(OLDEST[1], 20))
        if python := next(filter(None, newer), None):
            os.execv(python, [python, *sys.argv])
        sys.exit("The harness needs Python 3.10 or later. Name one with: make PYTHON=PATH")
    venv.create(home, symlinks=True)
    python = str(home / "bin/python")
    # Debian and Ubuntu leave ensurepip out of their Python, but may have a pip.
    pip = [python, "-m", "pip"]
    if subprocess.run([python, "-m", "ensurepip"], capture_output=True).returncode:
        pip = [sys.executable, "-m", "pip", "--python", python]
    uv = re.findall(r"(?m)^uv==\S+", (HERE / "run.txt").read_text())
    if subprocess.call(
        [*pip, "install", "--quiet", "--disable-pip-version-check", *offline(), *uv]
    ):
        sys.exit("Could not install uv. On Debian or Ubuntu, install python3-venv, and retry.")


def install(home: Path, pins: str) -> None:
    print(f"Installing the harness into {home}", flush=True)
    uv = [str(home / "bin/uv"), "pip", "install", "--quiet", "--compile-bytecode", *offline()]
    argv = [*uv, "--python", str(home / "bin/python"), "-r", pins, "-e", str(HERE.parent)]
    if status := subprocess.call(argv, env={**pip_settings(home), **os.environ}):
        sys.exit(status)
    # Under PYTHONDONTWRITEBYTECODE, as in many CI images, every command would compile it afresh.
    subprocess.call([home / "bin/python", "-m", "compileall", "-qq", HERE.parent / "harness"])


def pip_settings(home: Path) -> "dict[str, str]":
    """uv does not read pip's configuration, which is where a company's mirror usually is."""
    listings = (
        subprocess.run([python, "-m", "pip", "config", "list"], capture_output=True, text=True)
        for python in (str(home / "bin/python"), sys.executable)
    )
    listing = next((one.stdout for one in listings if not one.returncode), "")
    names = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE"}
    found = re.findall(r"(?m)^\S+\.(index-url|cert)=(.*)", listing)
    return {names[key]: ast.literal_eval(value) for key, value in found}


if __name__ == "__main__":
    if len(sys.argv) == 2:
        create(Path(sys.argv[1]))
    else:
        install(Path(sys.argv[1]), sys.argv[2])
