"""Which variants of a suite's command a selection starts."""

import re
from collections.abc import Mapping, Sequence
from itertools import compress, product
from pathlib import Path

from harness.agent.spec import file_of
from harness.agent.unittest_commands import starts_unittest
from harness.plan.jobs import Job
from harness.util.patterns import keyword_matches, words_of

# As in -m "device(kind='gpu')".
_MARKER_ARGUMENTS = re.compile(r"(?<=\w)\([^()]*=[^()]*\)")
# With more words in -k than this, a script is started without asking whether any test could fit.
_MAX_WORDS = 8


def is_wanted_script(
    job: Job, name: str, command: Sequence[str], files: Mapping[str, Path]
) -> bool:
    """Only a run shows which tests a script has, so start one that may have a selected test."""
    named = [test for test in job.tests if file_of(test) in (name, ".")]
    if job.tests and not named:
        return False
    # A script has no markers, so only an expression such as "not slow" selects it.
    if not keyword_matches(_MARKER_ARGUMENTS.sub("", job.markers or ""), ""):
        return False
    keyword = job.keyword or ""
    title = f"{job.suite_name} {name}"
    if keyword_matches(keyword, title):
        return True
    has_tests = (
        job.suite.junit
        or any("::" in test for test in named)
        or _starts_unittest(job, command, files)
    )
    return bool(has_tests) and _may_fit_a_test(job, keyword, title)


def _starts_unittest(job: Job, command: Sequence[str], files: Mapping[str, Path]) -> bool:
    """Look in the command and the scripts that it names, so that -k starts no training script."""
    return starts_unittest(command, lambda path: files.get(Path(job.suite.cwd, path).as_posix()))


def _may_fit_a_test(job: Job, keyword: str, title: str) -> bool:
    """Say whether some test's name could make -k true. A variant's name stands for the variant."""
    variants = {name.lower() for name in job.suite.variants}
    words = [word for word in words_of(keyword) if word.lower() not in variants]
    if len(words) > _MAX_WORDS:
        return True
    for choice in product((False, True), repeat=len(words)):
        if keyword_matches(keyword, " ".join([title, *compress(words, choice)])):
            return True
    return False
