"""`refcompiler diff`."""

import pytest

from refcompiler import cli

from .made_up_reports import case, run, saved

REGRESSED, FIXED, CHANGED = "Regressed", "Fixed", "Changed, but no worse"


@pytest.fixture
def diff(tmp_path, capsys):
    def compare(old, new, *options):
        status = cli.main(["diff", *saved(tmp_path, old, new), *options])
        return status, "".join(capsys.readouterr())

    return compare


def passed(*left):
    return {"outcome": "passed", "dispatched": list(left)}


@pytest.mark.parametrize(
    ("old", "new", "section"),
    [
        ("passed", "passed", None),
        ("value", "value", None),
        ("passed", "fallback", REGRESSED),
        ("passed", "skipped", REGRESSED),
        ("fallback", "skipped", REGRESSED),
        ("skipped", "value", REGRESSED),
        ("unsupported", "error", REGRESSED),
        ("special value", "value", REGRESSED),
        ("value", "shape", REGRESSED),
        ({"outcome": "value", "severity": "minor"}, "value", REGRESSED),
        ("value", {"outcome": "value", "violates": ["1.1", "3.1"]}, REGRESSED),
        (passed(), passed("aten.add"), REGRESSED),
        (passed("aten.mm"), passed("aten.mm", "aten.add"), REGRESSED),
        (passed(), passed("aten.helper"), REGRESSED),
        (passed("aten.add"), passed("aten.add", "aten.helper"), None),
        (passed("aten.add"), passed(), FIXED),
        (passed(), {"dispatched": None}, None),
        ("value", "passed", FIXED),
        ("skipped", "fallback", FIXED),
        ("value", "special value", CHANGED),
        ("value", "skipped", CHANGED),
        ("skipped", "unsupported", CHANGED),
        ("error", "unsupported", CHANGED),
        ("wrong", "value", None),  # from a release that gave no kinds
    ],
    ids=str,
)
def test_a_cases_change(diff, old, new, section):
    old, new = (case("a", x) if isinstance(x, str) else case("a", **x) for x in (old, new))
    status, text = diff(run(old), run(new))
    assert status == (section == REGRESSED)
    assert [x for x in (REGRESSED, FIXED, CHANGED) if f"{x} (1)" in text] == [section] * bool(
        section
    )


def test_another_selection(diff):
    whole = run(case("a"), case("b"), selected_by={"--tier": ["quick"]})
    part = run(case("a"), case("c", "value"), selected_by={"--tier": ["quick"], "-k": ["not b"]})
    status, text = diff(whole, part)
    assert status == 1 and "Lost ground: 1 case no longer run" in text and "--common" in text
    assert "selection: --tier quick, then --tier quick -k 'not b'" in text
    assert "New cases that fail (1)" in text and "50%" not in text
    status, text = diff(whole, part, "--common")
    assert status == 0 and "Only the cases in both runs are compared: 1" in text
    assert diff(whole, run(case("c")), "--common")[0] == 2
    assert diff(run(case("a")), part)[0] == 0


def test_an_incomplete_run_loses_ground(diff):
    whole, cut = run(case("a")), run(case("a"), complete=False)
    assert [diff(whole, cut)[0], diff(whole, cut, "--common")[0], diff(cut, whole)[0]] == [1, 1, 0]


def test_an_older_report_is_compared_by_its_outcomes(diff):
    status, text = diff(
        run({"id": "a", "outcome": "passed"}, profiles=None), run(case("a", "error"))
    )
    assert status == 1 and "%" not in text and "differ" not in text


def test_a_long_list_is_cut_and_its_cause_named(diff):
    old, new = (run(*(case(f"c{n}", x, "erf") for n in range(40))) for x in ("passed", "value"))
    text = diff(old, new)[1]
    assert "and 10 more" in text and "40  aten.erf" in text
    assert diff(old, new, "--all")[1].count("\nc") == text.count("\nc") + 10


def test_a_regression_shows_its_error_and_its_cause_an_example(diff):
    text = diff(run(case("c")), run(case("c", "value", error=0.5, bound=1e-6, message="far")))[1]
    assert "error 0.5, bound 1e-06: far" in text
    assert text.splitlines()[-1].split()[-1] == "c"


def test_a_reports_text_stays_text(diff):
    hostile = "\x1b[31m<img src=x> | ``@all`` \\| \x07\ud800"
    old, new = run(case("a")), run(case("a", "error", message=hostile), label="x\n# *y*")
    text = diff(old, new, "--format", "markdown")[1]
    assert "- New: `mine x # *y*`, 1 case" in text
    assert r"| ``` <img src=x> \| ``@all`` \\\| \x07\ud800 ``` |" in text
    assert diff(old, new)[1].replace("\n", "").isprintable()
