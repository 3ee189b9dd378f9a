"""Write a run's reports into its folder."""

from pathlib import Path

from harness.results.junit_writer import to_junit
from harness.results.model import Results
from harness.results.store import RESULTS_FILE, to_json, write_whole


def write_results(results: Results, out: Path) -> None:
    write_whole(out / RESULTS_FILE, to_json(results))
    write_whole(out / "junit.xml", to_junit(results))
