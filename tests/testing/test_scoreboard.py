"""The scoreboard, in a real browser."""

import json
import os
import shutil

import pytest

from refcompiler import cli

from ..saved_runs import saved_run
from .made_up_reports import case, run, saved

webdriver = pytest.importorskip("selenium.webdriver")

MARKUP = "</script><img src=x onerror=\"document.title='owned'\"><!-- $data &amp; <b>bold</b>"
ADD, GELU = "opinfo/add/float32/5x", "opinfo/F.gelu/float32/5x"
CLOSE, FAR = {"error": 0, "bound": 1e-6}, {"error": 0.1, "bound": 1e-6}
RUNS = {
    "good": [case(ADD, **CLOSE), case(GELU, ops="gelu", **CLOSE), case("models/m", **CLOSE)],
    MARKUP: [
        case(ADD, "value", message=MARKUP, stage=MARKUP, **FAR),
        case(GELU, ops="gelu", **CLOSE),
        case("models/m", "skipped", unclaimed=True),
    ],
}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    driver = shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs Chromium and ChromeDriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = "headless disable-gpu disable-quic no-first-run disable-sync window-size=1200,900"
    flags += " disable-background-networking disable-component-update disable-dev-shm-usage"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    def open_page(*reports):
        page = tmp_path / "page.html"
        assert cli.main(["report", *saved(tmp_path, *reports), "-o", str(page)]) == 0
        browser.get(page.as_uri())
        return browser

    yield open_page
    assert browser.get_log("browser") == []


@pytest.fixture
def page(show):
    shards = [
        run(*part, backend=backend, shard=shard, environment={"v": MARKUP}, profiles=["core"])
        | {"unobserved": ["fallbacks"] * number}
        for number, (backend, cases) in enumerate(RUNS.items())
        for shard, part in (("1/2", cases[:1]), ("2/2", cases[1:]))
    ]
    return show(*reversed(shards))


def find(page, selector):
    return page.find_elements("css selector", selector)


def texts(page, selector):
    return [element.text for element in find(page, selector)]


def test_scores_and_areas(page):
    assert texts(page, ".scores [data-name=core] b") == ["100%", "33.3%"]
    assert texts(page, ".scores [data-name=aliasing]") == ["not claimed"] * 2
    assert texts(page, "#areas tbody :is(th, td)") == [
        *("models", "1/1", "skipped"),
        *("opinfo", "2/2", "1/2✕1"),
    ]
    assert "Latency" not in texts(page, "h2")
    assert ["which ops it means to leave" in x for x in texts(page, "dd")] == [False, True]


def test_runs_on_different_devices_name_them(show):
    def on(*devices):
        runs = [run(case("a"), backend=x, environment={"device": x}) for x in devices]
        return texts(show(*runs), ".scores .device")

    assert sorted(on("cpu", "cuda")) == ["on cpu", "on cuda"]
    assert on("cpu") == []


def test_it_opens_on_the_faults_and_filters(page):
    listed = "#cases tbody th"
    assert texts(page, listed) == [ADD]
    find(page, "#outcome [value='']")[0].click()
    find(page, "#search")[0].send_keys("GELU")
    assert texts(page, listed) == [GELU]
    find(page, "#search")[0].send_keys("!")
    assert texts(page, "#count") == ["No case matches the filters."]
    find(page, "#areas button")[0].click()
    assert (texts(page, listed), texts(page, "#cases thead th")) == (["models/m"], ["case", "good"])


def test_causes_and_missing_ops_lead_to_their_cases(show):
    bad = [case("models/m", "value", "erf add"), case("a/erf", "value", "erf")]
    page = show(run(*bad, case("a/add"), case("a/mul", "unsupported", "mul", message="no")))
    assert texts(page, "#causes li button span") == ["aten.erf", "aten.mul: no"]
    find(page, "#causes li button")[1].click()
    assert texts(page, "#cases tbody th") == ["a/mul"]
    assert texts(page, "#support tbody tr") == ["aten.erf\n1 wrong", "aten.mul\n0 unsupported"]
    find(page, "#support tbody button")[0].click()
    assert texts(page, "#cases tbody th") == ["a/erf", "models/m"]
    find(page, "#causes a")[0].click()
    assert texts(page, ":target th") == ["1.1 Values agree with eager's"]


def test_two_runs_of_one_backend_stand_side_by_side(show):
    days = {"mon": ["passed", "alias", "passed"], "tue": ["passed", "value", "error"]}
    page = show(*(run(*map(case, "abc", outcomes), label=day) for day, outcomes in days.items()))
    assert texts(page, "#cases thead th") == ["case", "mine (mon)", "mine (tue)"]
    find(page, "#outcome [value=differs]")[0].click()
    assert texts(page, "#cases tbody td") == ["wrong", "wrong", "passed", "error"]


def test_who_is_ranked(show):
    page = show(
        run({"id": "a", "outcome": "passed"}, backend="old", profiles=None),
        run(*(case(x, dispatched=["aten.add"]) for x in "ab"), backend="forward"),
        run(case("a"), case("b", "value"), backend="real"),
    )
    assert texts(page, ".run strong") == ["real", "forward", "old"]
    assert texts(page, ".rank") == ["1"] and texts(page, ".totals")[-1] == "1 passed"
    assert texts(page, "[data-name=acceleration] b") == ["50%", "0%"]
    assert ["Not comparable" in text for text in texts(page, ".scores caption")] == [True] * 2


def test_a_broken_bound_lies_above_the_diagonal(page):
    (line,), (wrong,) = find(page, "figure:last-child .limit"), find(page, "circle.wrong")
    diagonal = int(line.get_attribute("x1")) + int(line.get_attribute("y1"))

    def is_above(dot):
        return int(dot.get_attribute("cx")) + int(dot.get_attribute("cy")) < diagonal

    assert is_above(wrong) and [is_above(x) for x in find(page, "circle.passed")] == [False] * 2
    assert texts(page, "figcaption small") == ["0 of 3 over the bound", "1 of 2 over the bound"]


def test_a_backends_text_stays_text(page):
    find(page, "#cases tbody button")[-1].click()
    assert texts(page, ".details pre") == [MARKUP]
    assert texts(page, ".run strong") == ["good", MARKUP]
    assert page.title == "Backend conformance" and find(page, "img") == []


def test_latency(browser, tmp_path):
    times = {("a", "pytorch"): 4e-3, ("a", MARKUP): 1.234e-3, (MARKUP, "pytorch"): 2e-5}
    (tmp_path / "run.json").write_text(json.dumps(saved_run(times, hardware=MARKUP)))
    assert cli.main(["report", str(tmp_path / "run.json"), "-o", str(tmp_path / "page.html")]) == 0
    browser.get((tmp_path / "page.html").as_uri())
    assert [text for text in texts(browser, "h2") if text] == ["Latency"]
    assert texts(browser, "#latency :is(th, td)") == [
        *("workload", "pytorch", MARKUP),
        *("a", "4", "1.23"),
        *(MARKUP, "0.02", "no result"),
    ]
    assert texts(browser, "#latency b") == ["1.23", "0.02"]
    assert find(browser, "img") == [] and browser.get_log("browser") == []
