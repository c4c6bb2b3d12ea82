"""Reading and merging reports."""

import json
from pathlib import Path

import pytest

from refcompiler import cli
from refcompiler.testing import scoreboard
from refcompiler.testing.results import merging, report, summary

from .made_up_reports import case, run

# As the first release wrote it.
OLDEST = {
    "schema": 1,
    "backend": "mine",
    "executor": "mine",
    "tier": "quick",
    "environment": {"device": "cpu", "hardware": "x86_64", "torch": "2.13.0", "version": "1"},
    "complete": True,
    "totals": {"passed": 1},
    "cases": [
        {"id": "a/one", "outcome": "passed", "as_expected": True, "seconds": 0.2, "message": ""}
    ],
}
BAD_FIELDS = {"kind": "odd", "severity": [], "stage": 1, "unclaimed": "yes", "computes": 1}
BAD_FIELDS |= {"requirements": ["9.1"], "violates": "1.1", "ops": ["add"], "dispatched": None}


def write(folder, name, cases=None, **header):
    listed = {"cases": [{"id": id, "outcome": x} for id, x in cases.items()]} if cases else {}
    (folder / name).write_text(json.dumps({**OLDEST, **listed, **header}))
    return str(folder / name)


def merge(folder, *paths):
    status = cli.main(["merge", *paths, "-o", str(folder / "all.json")])
    return status, merging.read(folder / "all.json")


def test_an_older_report_is_merged_whole(tmp_path):
    status, merged = merge(tmp_path, write(tmp_path, "old.json"))
    assert status == 0 and OLDEST.items() <= merged.items()


def test_shards_from_two_machines(tmp_path, capsys):
    other = {**OLDEST["environment"], "hardware": "arm64"}
    first = write(tmp_path, "1.json", {"a/one": "passed", "a/both": "wrong"}, shard="1/2")
    cases = {"b/two": "fallback", "a/both": "passed", "a/one": "skipped"}
    second = write(tmp_path, "2.json", cases, shard="2/2", environment=other)
    status, merged = merge(tmp_path, first, second)
    assert (status, merged["complete"], "shard" in merged) == (0, True, False)
    assert merged["totals"] == {"passed": 1, "fallback": 1, "wrong": 1}
    assert merged["environment"]["hardware"] == "arm64, x86_64"

    status, merged = merge(tmp_path, first, first)
    assert (status, merged["complete"]) == (1, False)
    assert "shard 2/2 is missing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("header", "problem"),
    [
        ({"tier": "full"}, "shard 2/2 is missing for the quick tier; the one given is full"),
        ({"selection": "b"}, "shard 2/2 is missing for the cases that shard 1/2 selected"),
    ],
)
def test_shards_of_different_runs_do_not_complete_each_other(tmp_path, capsys, header, problem):
    def shard(index, **header):
        header = {"selection": "a", "shard": f"{index}/2", **header}
        return write(tmp_path, f"{len(list(tmp_path.iterdir()))}.json", **header)

    status, merged = merge(tmp_path, shard(1), shard(2, **header))
    assert (status, merged["complete"]) == (1, False) and problem in capsys.readouterr().out
    status, merged = merge(tmp_path, shard(1), shard(2, **header), shard(2), shard(1, **header))
    assert (status, merged["complete"], "selection" in merged) == (0, True, False)


def test_an_older_shard_completes_a_newer_one(tmp_path):
    old = write(tmp_path, "1.json", shard="1/2")
    assert merge(tmp_path, old, write(tmp_path, "2.json", shard="2/2", selection="a"))[0] == 0


@pytest.mark.parametrize(("also", "tier"), [("b/two", "quick"), ("a/one", "full")])
def test_a_merged_report_claims_only_a_tier_that_every_part_reached(tmp_path, also, tier):
    full = write(tmp_path, "full.json", {"b/one": "passed", also: "passed"}, tier="full")
    assert merge(tmp_path, write(tmp_path, "quick.json"), full)[1]["tier"] == tier


def test_an_older_reports_long_message_is_shortened(tmp_path):
    long = {"id": "a/one", "outcome": "error", "message": "x" * 100_000}
    (tmp_path / "old.json").write_text(json.dumps({**OLDEST, "cases": [long]}))
    assert len(merge(tmp_path, str(tmp_path / "old.json"))[1]["cases"][0]["message"]) <= 8_000


def test_an_id_that_is_used_twice_keeps_its_worse_outcome():
    twice = report.Report(None)
    for outcome in ("skipped", "value", "alias", "passed"):
        twice.add(case("a/one", outcome))
    assert twice.totals() == {"wrong": 1} and twice.cases["a/one"]["kind"] == "value"


def test_a_surprise_in_a_shard_fails_the_merge(tmp_path, capsys):
    path = tmp_path / "r.json"
    path.write_text(json.dumps(OLDEST).replace('"as_expected": true', '"as_expected": false'))
    assert merge(tmp_path, str(path))[0] == 1
    assert "Not as expected: a/one" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "Expecting value"),
        ("[" * 100_000, "recursion"),
        ("[]", "no schema number"),
        ({"schema": 2}, "it has schema 2, and this release reads up to 1"),
        ({"cases": None}, "cases is missing"),
        ({"cases": [{"outcome": "passed"}]}, "case 1 has no id"),
        ({"cases": [{"id": "a", "outcome": ["fine"]}]}, "a has the unknown outcome"),
        ({"cases": [{"id": "a", "outcome": "wrong", "error": float("nan")}]}, "a has a bad"),
        ({"shard": "3/2"}, "not like 2/4"),
        ({"stale": "a"}, "stale is not a list"),
        ({"date": "today"}, "date is not an ISO 8601 time"),
        ({"label": 7}, "label is not a string"),
        ({"profiles": ["fast"]}, "profiles is not a list of core, "),
        ({"selected_by": {"-k": "a"}}, "selected_by is not"),
        *(
            ({"cases": [{"id": "a", "outcome": "wrong", name: value}]}, f"a: {name} is not")
            for name, value in BAD_FIELDS.items()
        ),
        ({"backend": "other"}, "the reports differ in backend: 'mine' and 'other'"),
        ({"backend_options": ["a=1"]}, "differ in backend_options"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_report_is_refused_and_nothing_is_written(tmp_path, capsys, content, problem):
    text = content if isinstance(content, str) else json.dumps({**OLDEST, **content})
    (tmp_path / "bad.json").write_text(text)
    paths = [write(tmp_path, "good.json"), str(tmp_path / "bad.json")]
    assert cli.main(["merge", *paths, "-o", str(tmp_path / "all.json")]) == 2
    assert problem in capsys.readouterr().err and not (tmp_path / "all.json").exists()


def test_the_summary_by_area():
    outcomes = {"a/1": "passed", "a/2": "passed", "a/3": "wrong", "long/1": "skipped"}
    assert list(summary.by_area([{"id": id, "outcome": x} for id, x in outcomes.items()])) == [
        "area  cases  passed  skipped  wrong",
        "a         3       2        .      1",
        "long      1       .        1      .",
        "all       4       2        1      1",
    ]


def test_runs_of_one_backend_get_the_shortest_labels_that_differ(tmp_path):
    other = {**OLDEST["environment"], "device": "cuda", "torch": "2.11.0"}
    headers = [{"executor": "gpu", "environment": other}, {}, {"backend_options": ["fast=1"]}]
    paths = [write(tmp_path, f"{index}.json", **header) for index, header in enumerate(headers)]
    assert scoreboard.labels([merging.read(Path(path)) for path in paths]) == [
        "mine (executor gpu)",
        "mine (executor mine, options none)",
        "mine (executor mine, options fast=1)",
    ]


def test_only_the_shards_of_one_run_are_joined():
    def shard(day, index):
        given = {"--tier": ["quick"], "--shard": [f"{index}/2"]}
        header = {"shard": f"{index}/2", "date": f"2026-01-0{day}T0{index}:00:00+00:00"}
        return run(case(f"{day}/{index}"), selected_by=given, **header)

    again = [run(case("a"), label="v2")] * 2
    runs = merging.merge_alike([shard(2, 1), shard(1, 2), shard(2, 2), shard(1, 1), *again])
    ids = [[x["id"] for x in each["cases"]] for each in runs]
    assert ids == [["a"], ["a"], ["1/1", "1/2"], ["2/1", "2/2"]]
    assert runs[2]["selected_by"] == {"--tier": ["quick"]} and runs[2]["complete"]
    assert scoreboard.labels(runs) == [
        *("mine (v2, run 1)", "mine (v2, run 2)"),
        *("mine (date 2026-01-01)", "mine (date 2026-01-02)"),
    ]


def test_parts_are_scored_together_only_under_one_claim():
    with pytest.raises(merging.ReportError, match="differ in profiles"):
        merging.merge([run(), run(profiles=["core"])])
    assert "profiles" not in merging.merge([run(), run(profiles=None)])


def test_a_lone_shard_is_a_sample_but_two_of_three_are_incomplete():
    first, second = (run(case(f"{n}"), shard=f"{n}/3") for n in (1, 2))
    (lone,), (pair,) = merging.merge_alike([first]), merging.merge_alike([first, second])
    assert (lone["complete"], pair["complete"]) == (True, False)
    assert summary.selection(lone) == "--tier quick --shard 1/3"
