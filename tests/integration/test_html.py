"""report.html in real Chromium."""

import re
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from support.metrics import SPEED, measured_night, without_figures
from support.needs import missing
from support.project import HARNESS, Outcome
from support.results import compared, hang, matrix, trained

from harness.history.regressions import with_regressions
from harness.reports.files import write_reports
from harness.reports.html import to_html
from harness.results import model, outcomes
from harness.results.notices import Notice

MARKUP = "</script><img src=x onerror=window.broken=1><b>&amp;"
PHONE, LAPTOP, DESKTOP = ({"width": width, "height": 900} for width in (390, 1280, 1920))
CRASHES = "test_a.py::test_crashes[a&b=c #1%]"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture
def show(browser):
    complaints = []
    pages = []

    def open_page(path, address="", **options):
        def complain_of_other_files(request):
            if request.url != path.as_uri():
                complaints.append(request)

        page = browser.new_page(offline=True, **options)
        pages.append(page)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", complain_of_other_files)
        page.goto(path.as_uri() + address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """The folder of a sweep that has one of each kind of result."""
    died = outcomes.Cause("crash", 1, "undefined symbol: ncclCommSplit", "Rebuild it.")
    crash = outcomes.Test(CRASHES, "failed", message="rank 1 died of SIGSEGV", cause=died)
    tries = (outcomes.Run(2, 0, "failed", message="once"), outcomes.Run(5, 0, "passed"))
    flaky = outcomes.Test("test_a.py::test_flaky", "flaky", message="once", runs=tries)
    known = outcomes.Test(
        "test_a.py::test_old", "known", cause=died, known_because="Keras 3 lacks it"
    )
    red = (crash, hang(4, 3), known, flaky)
    green = (*(outcomes.Test(test.id, "passed") for test in red[:3]), flaky)
    jobs = [
        model.JobResult("old", "unit", "passed", tests=green),
        model.JobResult("new", "unit", "failed", tests=red),
        model.JobResult("gpu", "unit", "not-run", "this machine has no GPU"),
    ]
    jobs += [
        model.JobResult(
            "old", f"another-suite-{n}", "passed", tests=(outcomes.Test("b", "passed"),)
        )
        for n in range(5)
    ]
    cells = tuple(model.SweepCell(name, {"nccl": name}) for name in ("old", "new", "gpu"))
    news = model.News((model.Change("new", "new", "unit", CRASHES),))
    results = model.Results(86400, jobs=tuple(jobs), sweep=model.Sweep("s", cells), news=news)
    out = tmp_path_factory.mktemp("night")
    write_reports(results, out)
    return out


def page_of(tmp_path, *jobs):
    path = tmp_path / "report.html"
    path.write_text(to_html(model.Results(1, jobs=jobs)))
    return path


def is_all_on_screen(page, selector):
    boxes = [element.bounding_box() for element in page.locator(selector).all()]
    width = page.viewport_size["width"]
    fits = page.evaluate("document.documentElement.scrollWidth") <= width
    return fits and boxes and all(0 <= box["x"] <= width - box["width"] for box in boxes)


def copied(page, view):
    page.locator(view).get_by_role("button", name="Copy").click()
    expect(page.locator(f"{view} button")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_a_failure_is_reached_by_keyboard_and_shows_a_version_mismatch(project, show):
    project.cell("cell", {"PYTEST_PACKAGE": "pytest==7.0.0"})
    code = f"""
        def test_fine(): pass
        @pytest.mark.parametrize("v", [{MARKUP!r}])
        def test_bad(v):
            print(v)
            assert rank != 1, v
            comm.barrier()
    """
    project.suite(code, ranks=2, grace=1)
    page = show(project.run().out / "report.html")

    expect(page.locator("#grid")).to_contain_text("pytest 7.0.0")
    expect(page.locator("#grid .badge")).to_have_text("✗ FAIL 2 of 3 failed")
    for _ in range(20):
        page.keyboard.press("Tab")
        if "test_bad" in page.evaluate("document.activeElement.closest('a')?.textContent ?? ''"):
            break
    page.keyboard.press("Enter")
    expect(page.locator("#test h2")).to_be_focused()
    expect(page.locator(".ranks > div")).to_contain_text(
        [f"AssertionError: {MARKUP}", "comm.barrier()"]
    )
    expect(page.locator("#test").get_by_text("✗ 7.4.4 differs")).to_be_visible()
    assert (page.locator("img, b").count(), page.evaluate("window.broken")) == (0, None)

    page.keyboard.press("/")
    page.keyboard.type("FINE")
    expect(page.locator(".test")).to_have_count(1)
    page.select_option("#verdict", "failed")
    expect(page.locator("#count")).to_have_text("0 of 0 tests")
    page.get_by_role("link", name="Overview").click()
    page.get_by_role("link", name="(environment)").click()
    expect(page.locator("#test pre")).to_contain_text(re.compile(r"7\.0\.0.*7\.4\.4|7\.4\.4.*7\.0"))


def test_a_failure_has_an_address_and_back_retraces_each_view(night, show):
    page = show(night / "report.html")
    page.locator("#grid").get_by_role("link", name="new/unit").click()
    page.select_option("#verdict", "failed")
    page.locator("#list").get_by_role("link", name=CRASHES).click()
    expect(page.locator("#test h2")).to_have_text(f"✗ failed {CRASHES}")
    page.reload()
    for opened in (page, show(night / "report.html", f"#{urlsplit(page.url).fragment}")):
        expect(opened.get_by_text("rank 1 died of SIGSEGV").first).to_be_in_viewport()

    def is_listing(verdict, count):
        for name, value in {"cell": "new", "suite": "unit", "verdict": verdict}.items():
            expect(page.locator(f"#{name}")).to_have_value(value)
        expect(page.locator(".test:visible")).to_have_count(count)

    page.go_back()
    is_listing("failed", 2)
    page.go_back()
    is_listing("", 4)
    page.locator("#search").press_sequentially("flaky")
    is_listing("", 1)
    page.go_back()
    is_listing("", 4)
    expect(page.locator("#search")).to_have_value("")
    page.go_back()
    expect(page.locator("#grid")).to_be_visible()
    page.go_forward()
    is_listing("", 4)


@pytest.mark.parametrize(
    ("address", "lacks", "view"),
    [
        ("#view=test&cell=gone&suite=unit&test=test_old", "that test in gone/unit", "#tests"),
        ("#view=tests&cell=gone", 'cell "gone"', "#tests"),
        ("#view=%3Cb%3E%zz", 'view "<b>%zz"', "#grid"),
    ],
)
def test_an_address_from_another_report_says_what_this_one_lacks(night, show, address, lacks, view):
    page = show(night / "report.html", address)
    expect(page.get_by_role("alert")).to_contain_text(lacks)
    expect(page.locator(view)).to_be_visible()


def test_the_compatibility_page_and_the_news_lead_to_the_failure(night, show):
    page = show(night / "compatibility.html", viewport=PHONE)
    expect(page.locator("#about")).to_contain_text("02 Jan 1970")
    expect(page.locator("#grid")).to_be_hidden()
    assert is_all_on_screen(page, "#compatibility td:visible")
    colour = "one => getComputedStyle(one).color"
    works, fails = (page.get_by_role("link", name=name) for name in ("works", "fails"))
    assert works.evaluate(colour) != fails.evaluate(colour)
    fails.click()
    expect(page.locator("#test h2")).to_contain_text(CRASHES)
    page.go_back()
    expect(page.locator("#compatibility")).to_be_visible()
    page.get_by_role("link", name="Overview").click()
    page.locator("#news").get_by_role("link").click()
    expect(page.get_by_role("heading", name=CRASHES)).to_be_visible()


def test_a_search_gives_every_cells_verdict_and_says_what_the_filters_hide(night, show):
    page = show(night / "report.html")
    page.locator("#grid").get_by_role("link", name="old/unit").click()
    expect(page.locator("#job")).to_be_visible()
    page.fill("#search", "test_crashes")
    expect(page.locator("#hint")).to_contain_text("hide 2 matching results, including 1 failure")
    page.get_by_role("link", name="Clear the filters").click()
    verdicts = page.locator("#list .verdict")
    not_run = "! NOT RUNgputhis machine has no GPU"
    expect(verdicts).to_have_text(["✗ failednewrank 1 died of SIGSEGV", "✓ passedold", not_run])
    for text, found in {
        "ncclcommsplit": ["failednew", "knownnew"],
        "Keras 3": ["knownnew"],
        "no GPU": [not_run],
        "waiting for rank 3": ["failednew"],
    }.items():
        page.fill("#search", text)
        expect(verdicts).to_have_count(len(found))
        expect(verdicts).to_contain_text(found)


def test_the_grid_shows_flaky_and_known_tests_on_a_phone_and_tries_count_from_one(night, show):
    page = show(night / "report.html", viewport=PHONE)
    assert is_all_on_screen(page, "#grid a")
    expect(page.locator("#grid td small a")).to_have_text(["1 flaky", "1 flaky", "1 known"])
    page.locator("#grid").get_by_role("link", name="1 flaky").first.click()
    page.locator("#list").get_by_role("link", name="test_flaky").click()
    expect(page.locator("#test h3")).to_have_text(["Try 1 of 2", "Try 2 of 2", "In every cell"])


@pytest.mark.parametrize("viewport", [PHONE, DESKTOP])
def test_the_rank_at_fault_leads_and_like_ranks_are_one_panel(tmp_path, show, viewport):
    path = page_of(tmp_path, model.JobResult("cell", "suite", "failed", tests=(hang(),)))
    page = show(path, viewport=viewport)
    page.locator("#causes").get_by_role("link").click()
    titles = ["rank 511 on node63", "ranks 0-510, 512-1023 on 128 nodes"]
    expect(page.locator(".ranks strong")).to_have_text(titles)
    assert is_all_on_screen(page, ".ranks > div")


def test_a_copied_command_reruns_exactly_its_test_in_another_copy(project, show, tmp_path):
    code = """
        @pytest.mark.parametrize("v", ["a", "a  '$(b)' \\"c\\" !*", "a b"])
        def test_a(v, request): assert request.config.getoption("--slow") and v != "a"
    """
    project.suite(code)
    project.suite("def test_a(): pass", name="other")
    project.write(
        "conftest.py", "def pytest_addoption(parser): parser.addoption('--slow', action='count')"
    )
    ran = project.run("--config", project.root / "harness.toml", "--", "--slow")
    theirs = project.root.rename(tmp_path / "theirs")
    page = show(theirs / "harness-results/report.html", permissions=["clipboard-read"])
    path = f"{Path(HARNESS).parent}:{project.environment['PATH']}"

    def rerun(command):
        assert "/" not in command
        options = {"cwd": theirs, "env": {**project.environment, "PATH": path}, "text": True}
        done = subprocess.run(["sh", "-c", command], capture_output=True, **options)
        return Outcome(done.returncode, done.stdout, done.stderr, theirs / "harness-results")

    assert f" run --config {project.root}/harness.toml " in ran.stdout
    page.locator("#grid").get_by_role("link", name="cell/suite").click()
    of_job = copied(page, "#job")
    page.locator("#list").get_by_role("link", name="$(b)").click()
    assert rerun(copied(page, "#test")).verdicts == {"test_a[a  '$(b)' \"c\" !*]": "passed"}
    assert list(rerun(of_job).verdicts.values()) == ["failed", "passed", "passed"]


def test_a_build_error_shows_its_log_and_stands_for_the_cells_tests(project, show):
    project.cell("broken", {"REQUIREMENTS": "--no-such-option"})
    project.suite("def test_a(): pass")
    page = show(project.run().out / "report.html")
    page.fill("#search", "test_a")
    expect(page.locator("#list .verdict")).to_contain_text(["passed", "broken(build): The build"])
    page.locator("#list").get_by_role("link", name="broken").click()
    page.locator("#list").get_by_role("link", name="(build)").click()
    expect(page.locator("#test")).to_contain_text("The build failed: error: unexpected argument")
    expect(page.locator(".ranks pre")).to_contain_text("--no-such-option")
    expect(page.locator("#test .command code")).to_have_text(
        re.compile(r"^harness run --runtime venv --cell broken --suite suite --hash-seed \d+$")
    )
    address = page.get_by_role("link", name="The whole log").evaluate("link => link.href")
    assert "--no-such-option" in Path(urlsplit(address).path).read_text()


def test_an_interrupted_run_shows_what_finished_and_what_did_not(project, show):
    project.suite("def test_done(): pass\ndef test_stuck(): print('stuck now'); time.sleep(9999)")
    process = project.start("run")
    project.wait_for_log("stuck now")
    process.send_signal(signal.SIGINT)
    page = show(project.finish(process).out / "report.html")
    expect(page.locator("h1")).to_contain_text("INTERRUPTED")
    expect(page.locator("#grid .badge")).to_have_text("✗ UNFINISHED [1]")
    page.locator("#grid .badge").click()
    expect(page.locator("#job")).to_contain_text(re.compile("interrupted at: .*harness run"))
    rows = [
        re.compile(text) for text in ("test_done.*passed", "suite.*no res", "test_stuck.*no res")
    ]
    expect(page.locator(".test")).to_have_text(rows)


def test_a_run_of_100000_tests_builds_one_page_of_them(tmp_path, show):
    tests = [outcomes.Test(f"test_a.py::test_{n}", "passed") for n in range(10_000)]
    job = model.JobResult("cell", "suite", "passed", seconds=1, tests=tuple(tests))
    jobs = [
        replace(
            job, cell=f"c{n % 2}", suite=f"s{n // 2}", started=1 + n // 2, gpus=(f"GPU-{n % 2}",)
        )
        for n in range(10)
    ]
    jobs[-1] = replace(jobs[-1], tests=(*tests[:-1], replace(tests[-1], verdict="failed")))
    page = show(page_of(tmp_path, *jobs))

    expect(page.locator(".lane > span")).to_have_text(["GPU-0", "GPU-1"])
    page.get_by_role("link", name="Tests", exact=True).click()
    expect(page.locator("#count")).to_have_text("100 of 50,000 tests")
    expect(page.locator(".test").first).to_contain_text("test_9999s4✗ failedc1✓ passedc0")
    assert page.locator("*").count() < 2000
    page.locator("#more").click()
    last = page.locator(".test").last
    last.locator("a").first.click()
    expect(page.locator("#test h2")).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#count")).to_have_text("200 of 50,000 tests")
    expect(last).to_be_in_viewport()
    page.fill("#search", "test_4999")
    expect(page.locator("#count")).to_have_text("5 of 5 tests")


def test_the_page_follows_the_readers_light_or_dark(night, show):
    light = show(night / "report.html", color_scheme="light")
    dark = show(night / "report.html", color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    assert light.evaluate(background) != dark.evaluate(background)


def test_artifacts_are_linked_and_summaries_stay_text(project, show):
    hook = f"def pytest_terminal_summary(terminalreporter): terminalreporter.line({MARKUP!r})"
    project.write("conftest.py", hook)
    project.suite("def test_a(): open('loss #1 &.txt', 'w').write('0.25')", artifacts="*.txt")
    page = show(project.run().out / "report.html")
    expect(page.locator("#outputs pre")).to_have_text(MARKUP)
    address = page.locator("#outputs a").evaluate("link => link.href")
    assert Path(unquote(urlsplit(address).path)).read_text() == "0.25"


def test_a_metric_is_plotted_with_its_pin_changes_beside_other_cells(show, tmp_path):
    for number in range(1, 13):
        pin, value = (MARKUP, (66, 65, 67)) if number > 10 else ("2.19", 100 + number % 3)
        night = measured_night(number, pin=pin, old=100 + number % 2, new=value)
        results = with_regressions(night, tmp_path / "h.db")
    write_reports(results, tmp_path)
    page = show(tmp_path / "report.html", viewport=PHONE)
    page.locator("#measured a").click()
    page.reload()
    row = page.locator("#metrics tbody tr", has_text="new")
    expect(row).to_contain_text("66 samples/s-34.0% against 100")
    plot = page.locator("figure").first
    expect(plot.locator("figcaption")).to_contain_text("new")
    assert [plot.locator(mark).count() for mark in ("circle", "circle.red", ".pin")] == [12, 2, 1]
    expect(plot).to_contain_text(f"1970-01-12 00:00 pin NCCL: 2.19 -> {MARKUP}")
    good, bad = (plot.locator(f"circle.{kind}").last.bounding_box() for kind in ("run", "red"))
    assert good["x"] < plot.locator(".pin").bounding_box()["x"] < bad["x"]
    assert good["y"] < bad["y"]
    assert is_all_on_screen(page, "#metrics svg, #metrics .badge")
    row.get_by_text("regressed").click()
    expect(page.locator("#test")).to_contain_text("against its baseline of")
    expect(page.locator("#test")).to_contain_text(f"last good run: pin NCCL: 2.19 -> {MARKUP}")
    page.get_by_text("speed over the nights").click()
    expect(plot).to_be_visible()
    page.goto(page.url.replace("speed", "gone"))
    expect(page.locator("#lost")).to_have_text('This report has no metric "gone".')


@pytest.mark.parametrize("lacking", [["new"], ["old", "new"]])
def test_a_cell_that_lacks_a_metric_is_red_among_the_others(show, tmp_path, lacking):
    write_reports(without_figures(measured_night(1, old=100, new=1), *lacking), tmp_path)
    page = show(tmp_path / "report.html")
    page.locator("#measured a.bad").click()
    expect(page.locator("#metrics tbody tr")).to_have_count(2)
    page.locator("#metrics tbody tr", has_text="new").locator("a.bad", has_text="missing").click()
    expect(page.locator("#test")).to_contain_text("speed is declared, but no rank gave it")


LONG = "allreduce_bandwidth" + "OfLargeMessages" * 6


@pytest.mark.parametrize(("suites", "is_a_table"), [(6, True), (30, False)])
def test_no_suite_is_out_of_sight_and_idle_cells_are_a_line(tmp_path, show, suites, is_a_table):
    path = tmp_path / "report.html"
    path.write_text(to_html(matrix(suites)))
    page = show(path, viewport=LAPTOP)
    expect(page.locator("#grid td .badge")).to_have_count(3 * suites)
    assert is_all_on_screen(page, "#grid a")
    assert page.locator("#grid thead").is_visible() == is_a_table
    expect(page.locator(".idle")).to_contain_text("NOT RUN in 5 cells this machine has no GPU")
    page.set_viewport_size(PHONE)
    expect(page.locator("#grid thead")).to_be_hidden()
    assert is_all_on_screen(page, "#grid a")
    page.get_by_role("link", name="Which suites?").click()
    expect(page.locator(".test")).to_contain_text(["The suite torch"])


@pytest.mark.parametrize("viewport", [PHONE, LAPTOP])
def test_long_names_widen_no_view(tmp_path, show, viewport):
    rule = replace(SPEED, name=LONG, unit=LONG, min=50)
    results = measured_night(1, rule, hardware=LONG, test=LONG, **{LONG: 1, "old": 100})
    labels = {f"axis{n}": "2.16.2" for n in range(8)}
    cells = tuple(model.SweepCell(job.cell, labels) for job in results.jobs)
    red = [replace(job.metrics[0], verdict="out-of-bounds") for job in results.jobs]
    jobs = [replace(job, metrics=(metric,)) for job, metric in zip(results.jobs, red, strict=True)]
    write_reports(replace(results, jobs=tuple(jobs), sweep=model.Sweep(LONG, cells)), tmp_path)
    page = show(tmp_path / "report.html", viewport=viewport)
    for view in ("Overview", "Compatibility", "Metrics", "Tests"):
        page.locator("nav").get_by_role("link", name=view).click()
        expect(page.locator(f"#{view.lower()}")).to_be_visible()
        assert is_all_on_screen(page, "a:visible, td:visible, select:visible"), view


def test_a_search_finds_cells_verdicts_output_and_a_faults_everyday_name(night, tmp_path, show):
    page = show(night / "report.html")
    rows = page.locator(".test")
    for text, found in {
        "gpu": ["The suite unit"],
        "NOT RUN": ["The suite unit"],
        "new": ["test_crashes", "test_hangs", "test_flaky", "test_old"],
        "segfault": ["test_crashes"],
        "new known": ["test_old"],
        "time.sleep(600)": ["test_hangs"],
    }.items():
        page.fill("#search", text)
        expect(rows).to_have_count(len(found))
        expect(rows).to_contain_text(found)

    printed = outcomes.Run(1, 0, "error", message="no", output="changed\nloss is 7.25\nthe end")
    tests = (
        hang(2, 1, "test_stops"),
        outcomes.Test("test_exchange", "error", message="no", runs=(printed,)),
        outcomes.Test("test_twice", "flaky"),
    )
    page = show(page_of(tmp_path, model.JobResult("cell", "suite", "failed", tests=tests)))
    for text, found in {"hang": "test_stops", "flaky": "test_twice", "7.25": "is 7.25"}.items():
        page.fill("#search", text)
        expect(page.locator(".test")).to_have_text([re.compile(found)])
    page.fill("#search", "")
    page.select_option("#verdict", "failed")
    expect(page.locator(".test")).to_have_text([re.compile("exchange"), re.compile("stops")])


@pytest.mark.parametrize("scope", ["gpu", "gpu/test_a.py", "gpu/test_a.py::(import TestA)"])
def test_a_test_is_skipped_with_what_encloses_it(tmp_path, show, scope):
    ran = (outcomes.Test("gpu/test_a.py::TestA::test_b", "passed"),)
    skipped = (
        outcomes.Test(scope, "skipped", message="no torch"),
        outcomes.Test("other", "passed"),
    )
    jobs = (model.JobResult(f"c{n}", "s", "passed", tests=t) for n, t in enumerate([ran, skipped]))
    page = show(page_of(tmp_path, *jobs), "#view=tests&search=test_b")
    expect(page.locator("#list .verdict")).to_contain_text(["passedc0", "skippedc1no torch"])
    page.locator("#list").get_by_role("link", name="c1").click()
    expect(page.locator("#test h2")).to_contain_text(f"skipped {scope}")
    page.fill("#search", "gpu")
    expect(page.locator("#list .badge")).to_contain_text(["passed", "skipped", "skipped"])
    expect(page.locator("#list")).not_to_contain_text("no result")


def test_back_returns_the_focus_to_where_the_reader_left(night, show):
    page = show(night / "report.html")
    steps = [
        page.locator("#grid").get_by_role("link", name="new/unit"),
        page.locator(".test", has_text="test_hangs").get_by_role("link", name="new"),
        page.locator("#test .verdict").get_by_role("link", name="old"),
    ]
    for link in steps:
        link.press("Enter")
    expect(page.locator("#test h2")).to_contain_text("passed")
    for link in reversed(steps):
        page.go_back()
        expect(link).to_be_focused()
    page.locator("#search").press_sequentially("old")
    page.go_back()
    expect(page.locator("#search")).to_be_focused()


@pytest.mark.parametrize("viewport", [PHONE, LAPTOP])
def test_ranks_and_cells_are_plotted_together_up_to_where_they_part(tmp_path, show, viewport):
    drifts = trained("new", 4, odd=2, comparisons=(compared("reference_cell", MARKUP, 5),))
    page = show(page_of(tmp_path, trained("old"), drifts), viewport=viewport)
    page.locator("#trained").get_by_role("link", name="train.py").click()
    ranks, cells, green = (page.locator("#steps .steps").nth(n) for n in range(3))
    expect(ranks).to_contain_text("rank 2, parts at step 3")
    expect(cells).to_contain_text(f"{MARKUP}new, parts at step 5")
    expect(green.locator(".parting")).to_have_count(0)

    def dot(line, step):
        name = f", step {step}:"
        return cells.locator("figure").nth(1).locator(f"circle.line-{line}", has_text=name)

    def centre(mark, axis):
        return mark.evaluate(f"mark => mark.{axis}.baseVal.value")

    assert centre(dot(1, 4), "cy") == centre(dot(0, 4), "cy")
    assert centre(dot(1, 5), "cy") < centre(dot(0, 5), "cy")
    assert centre(cells.locator(".parting").nth(1), "x1") == centre(dot(1, 5), "cx")
    ranks.get_by_text("The figures").press("Enter")
    expect(ranks.locator("tr", has_text="Step 3").first).to_contain_text("2.157669" + "2.159827")
    expect(ranks.locator("thead").first).to_be_visible(visible=viewport is LAPTOP)
    assert is_all_on_screen(page, "#steps svg, #steps td:visible")

    page.goto(page.url.replace("view=steps", "view=test&cell=new"))
    expect(page.locator("#test .steps h3")).to_contain_text(["ranks of new", "Cells against"])
    page.locator("#test").get_by_role("link", name="new/s").click()
    expect(page.locator("#job")).to_contain_text("replicas: broken It saw 9 steps.")


def test_deaths_warnings_and_rates_are_shown_and_found(tmp_path, show):
    death = Notice("thread", f"A thread died of {MARKUP}", "in prefetch", "data.py", 12)
    warning = Notice("warning", "UserWarning: slow path")
    tests = (
        outcomes.Test(
            "a", "passed", runs=(outcomes.Run(1, 1, "passed", notices=(death, warning)),)
        ),
        outcomes.Test("b", "failed", notes=("It passes alone.",), rate=(3, 20), after=("a b",)),
    )
    rerun = ("harness", "run", "--cell", "c")
    page = show(page_of(tmp_path, model.JobResult("c", "s", "failed", tests=tests, rerun=rerun)))
    expect(page.locator("#deaths summary")).to_have_text(f"{death.message} data.py:12, 1 test")
    expect(page.locator("#rates li")).to_have_text("3 of 20 runs (15%): b in c/s")
    for search, shown in {
        "prefetch": "in prefetch",
        "slow path": warning.message,
        "alone": "--after 'a b' --test b",
    }.items():
        page.fill("#search", search)
        page.locator("#list").get_by_role("link", name="c", exact=True).click()
        expect(page.locator("#test")).to_contain_text(shown)
