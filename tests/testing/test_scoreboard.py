"""The scoreboard, in a real browser."""

import json
import os
import shutil

import pytest

from refcompiler import cli

from ..saved_runs import saved_run

webdriver = pytest.importorskip("selenium.webdriver")

MARKUP = "</script><img src=x onerror=\"document.title='owned'\"><!-- $data &amp; <b>bold</b>"
RUNS = {
    "good": {
        "opinfo/add/float32/5x": "passed",
        "opinfo/F.gelu/float32/5x": "passed",
        "models/m": "passed",
    },
    MARKUP: {
        "opinfo/add/float32/5x": "wrong",
        "opinfo/F.gelu/float32/5x": "passed",
        "models/m": "skipped",
    },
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
def page(browser, tmp_path):
    for number, (backend, outcomes) in enumerate(RUNS.items()):
        cases = [
            {"id": id, "outcome": outcome, "message": MARKUP * (outcome == "wrong")}
            | ({} if outcome == "skipped" else {"error": 0.1 * (outcome == "wrong"), "bound": 1e-6})
            for id, outcome in outcomes.items()
        ]
        header = {"schema": 1, "backend": backend, "executor": "e", "environment": {"v": MARKUP}}
        header["unobserved"] = ["fallbacks"] * number
        for shard, part in (("1/2", cases[:1]), ("2/2", cases[1:])):
            report = {**header, "shard": shard, "cases": part}
            (tmp_path / f"{number}{shard[0]}.json").write_text(json.dumps(report))
    reports = sorted(map(str, tmp_path.glob("*.json")), reverse=True)
    assert cli.main(["report", *reports, "-o", str(tmp_path / "page.html")]) == 0
    browser.get((tmp_path / "page.html").as_uri())
    yield browser
    assert browser.get_log("browser") == []


def find(page, selector):
    return page.find_elements("css selector", selector)


def texts(page, selector):
    return [element.text for element in find(page, selector)]


def test_backends_by_area_and_by_op(page):
    assert texts(page, ".score") == ["100%", "33.3%"]
    assert texts(page, "#areas tbody :is(th, td)") == [
        *("models", "1/1", "skipped"),
        *("opinfo", "2/2", "1/2✕1"),
    ]
    assert texts(page, "#ops tbody th") == ["add", "gelu"]
    assert "Latency" not in texts(page, "h2")
    notes = texts(page, ".run small")
    assert ["whether it left ops to PyTorch" in note for note in notes] == [False, True]


def test_filters(page):
    listed = "#cases tbody th"
    find(page, "#search")[0].send_keys("GELU")
    assert texts(page, listed) == ["opinfo/F.gelu/float32/5x"]
    find(page, "#search")[0].send_keys("!")
    assert texts(page, "#count") == ["No case matches the filters."]
    page.refresh()
    find(page, "#outcome [value=faults]")[0].click()
    assert texts(page, listed) == ["opinfo/add/float32/5x"]
    page.refresh()
    find(page, "#areas button")[0].click()
    assert (texts(page, listed), texts(page, "#cases thead th")) == (["models/m"], ["case", "good"])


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
