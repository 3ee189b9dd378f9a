"""Get a test step's folder ready for Buildkite, which takes 5,000 artifacts from a job."""

import os
import subprocess
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.reports.console import warn
from harness.reports.files import write_reports
from harness.results.folder import claim_file
from harness.results.model import (
    ARTIFACTS_FOLDER,
    COVERAGE_FOLDER,
    JOBS_FOLDER,
    RESULTS_FILE,
    Artifact,
    JobResult,
)
from harness.results.store import load_results
from harness.util.errors import describe_os_error
from harness.util.text import count_of

# The rest of the 5,000 is left to plugins.
_MAX_FILES = 4900
_LARGE_FOLDERS = (ARTIFACTS_FOLDER, f"{COVERAGE_FOLDER}/htmlcov")


def hand_over(out: Path) -> None:
    """Upload results.json, and leave no more files than the step's `artifact_paths` can upload.

    A failure here only warns, since the agent then still tries to upload everything.
    """
    results = out / RESULTS_FILE
    try:
        pack(out, _MAX_FILES)
    except OSError as error:
        warn([f"The artifacts could not be packed. {describe_os_error(error)}"])
    try:
        subprocess.run(["buildkite-agent", "artifact", "upload", results], check=True)
        # Buildkite refuses to download a path that was uploaded twice.
        results.unlink()
    except (OSError, subprocess.CalledProcessError) as error:
        warn([f"{results} could not be uploaded ahead of the other files. {error}"])


def pack(out: Path, limit: int) -> None:
    """Zip the fullest folders until `limit` files are left, and link the reports to the zips."""
    excess = len(_files_in(out)) - limit
    contents = {}
    for name in _LARGE_FOLDERS:
        for folder in out.glob(f"{JOBS_FOLDER}/*/*/{name}"):
            contents[folder] = _files_in(folder)
    archives = {}
    for folder in sorted(contents, key=lambda folder: -len(contents[folder])):
        if excess > 0 and len(contents[folder]) > 1:
            archives[folder] = _archive_of(folder, contents[folder], out)
            excess -= len(contents[folder]) - 1
    if not archives:
        return
    results = load_results(out)
    jobs = tuple(_with_archive(job, archives, out) for job in results.jobs)
    write_reports(replace(results, jobs=jobs), out)
    # Only now, so that a full disk loses nothing.
    for folder in archives:
        for file in contents[folder]:
            file.unlink()


def _archive_of(folder: Path, files: Sequence[Path], out: Path) -> Artifact:
    name = f"{folder.name}.zip"
    # One of the files may have that name.
    while os.path.lexists(folder / name):
        name = f"all-{name}"
    archive = claim_file(out, folder.relative_to(out) / name)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as writer:
        for file in files:
            writer.write(file, file.relative_to(folder))
    made_by = f"{count_of(len(files), 'file')}, packed for Buildkite"
    return Artifact(name, archive.stat().st_size, made_by)


def _with_archive(job: JobResult, archives: Mapping[Path, Artifact], out: Path) -> JobResult:
    if job.artifacts_folder and (archive := archives.get(out / job.artifacts_folder)):
        return replace(job, artifacts=(archive,))
    return job


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
