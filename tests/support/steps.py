"""Read what `replicas` has said of the cases in tests/data/steps."""

import re

AVERAGE = "The gradients differed: they are not averaged"
START = "Only the starting weights differed"


def assert_faults(run, expected, unseen=None):
    """`expected` has the odd rank and some words for each test that is red. No other may be.

    `unseen` has some words for each test whose record is incomplete.
    """
    red = {}
    lacking = {}
    for test in run.job["tests"]:
        if test["verdict"] in ("failed", "error"):
            _, name, *check = test["id"].split("::")
            (lacking if check else red)[name] = test
    assert lacking.keys() == (unseen or {}).keys(), lacking
    for name, test in lacking.items():
        assert unseen[name] in test["message"]
    assert red.keys() == expected.keys(), red.keys() ^ expected.keys()
    for name, (rank, *words) in expected.items():
        cause = red[name]["cause"]
        assert (name, cause["category"], cause["rank"]) == (name, "divergence", rank)
        assert [text for text in words if text not in red[name]["message"]] == []


def ids_that_ran(run):
    ids = {test["id"] for test in run.job["tests"] if test["verdict"] != "skipped"}
    return {name for name in ids if not name.endswith("(replicas)")}


def of_test(run, records, name):
    """Pick one test's entries from a part's `trainings` or `evidence`."""
    return [one for one in run.job["parts"][0][records] if one["test"].endswith(name)]


def first_step(run, name, rank=0):
    (training,) = of_test(run, "trainings", name)
    return training["series"][rank]["steps"][1]


def notice(run, name):
    (evidence,) = of_test(run, "evidence", name)
    return evidence["notice"]


def printed_figures(run, rank):
    """Return the loss and the gradient norm that `test_figures` has computed itself."""
    log = (run.out / run.job["log"]).read_text()
    return list(map(float, re.search(rf"figures of rank {rank}: (\S+) (\S+)", log).groups()))
