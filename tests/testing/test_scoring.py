"""Scores, and who is ranked with whom."""

import pytest

from refcompiler.testing.results import summary
from refcompiler.testing.results.scoring import Score, groups, scores

from .made_up_reports import case, run

LEFT = {"dispatched": ["aten.add"]}


@pytest.mark.parametrize(
    ("entry", "core", "aliasing"),
    [
        (case("a"), (1, 1), (0, 0)),
        (case("a", "fallback"), (1, 1), (0, 0)),
        (case("a", "unsupported"), (0, 1), (0, 0)),
        (case("a", "value"), (0, 1), (0, 0)),
        (case("a", "alias"), (1, 1), (0, 1)),
        (case("a", "alias", violates=["1.1", "3.1"]), (0, 1), (0, 1)),
        (case("a", "value", cites="3.1"), (0, 0), (0, 1)),
        (case("a", "special value", cites="3.1"), (0, 0), (1, 1)),
        (case("a", "error", cites="3.1 1.1"), (0, 1), (0, 1)),
        (case("a", "wrong"), (0, 1), (0, 0)),
        (case("a", "skipped"), (0, 0), (0, 0)),
        (case("a", "skipped", unclaimed=True), (0, 1), (0, 0)),
    ],
)
def test_where_a_case_counts(entry, core, aliasing):
    found = scores(run(entry))
    assert (found["core"], found["aliasing"]) == (core, aliasing)


def test_an_unclaimed_profile_costs_nothing():
    skip = case("b", "skipped", cites="3.1 1.1", unclaimed=True)
    report = run(case("a"), skip, case("c", "alias"), profiles=["core", "training"])
    assert list(summary.by_profile(report)) == [
        "Correctness: core 100% (2/2)",
        "Profiles not claimed: special-values, aliasing, dynamic-shapes, torch-tensorrt, "
        "torch-compile, quantization",
        "Acceleration: 50% (1/2)",
    ]


@pytest.mark.parametrize(
    ("entry", "acceleration"),
    [
        (case("b", **LEFT), (1, 2)),
        (case("b", "value", dispatched=[]), (1, 2)),
        (case("b", "fallback", dispatched=[]), (1, 2)),
        (case("b", "crashed", ops=""), (1, 2)),
        (case("b", "skipped", ops="", unclaimed=True), (1, 2)),
        (case("b", ops="view", computes=None), (1, 1)),
        (case("b", cites="2.1"), (1, 1)),
        (case("b", dispatched=None), (1, 1)),
    ],
)
def test_acceleration(entry, acceleration):
    assert scores(run(case("a"), entry))["acceleration"] == acceleration


def test_only_every_case_makes_100_percent():
    assert [str(Score(*x)) for x in ((9999, 10000), (3, 3), (0, 3))] == ["99.9%", "100%", "0%"]


def test_only_observed_work_is_ranked():
    reports = [
        run(case("a", **LEFT), case("b", **LEFT)),
        run(case("a"), case("b"), unobserved=["dispatch"]),
        run(case("a", dispatched=None), case("b", dispatched=None)),
        run(case("a"), case("b"), complete=False),
        run(case("a"), case("b", "value")),
        run(case("a"), case("b", **LEFT)),
        run(case("a", **LEFT), case("b")),
    ]
    (group,) = groups(reports)
    ranks = [(5, 1), (6, 1), (4, 3), (1, None), (2, None), (3, None), (0, None)]
    assert [(x.run, x.rank) for x in group.standings] == ranks
    idle = group.standings[-1].scores
    assert (str(idle["core"]), str(idle["acceleration"])) == ("100%", "0%")


def test_runs_of_different_cases_are_ranked_apart():
    both = [case("a"), case("b", "value")]
    trains = [case("t", cites="5.1"), {"id": "unbuilt", "outcome": "skipped"}]
    reports = [run(*both, profiles=None), run(case("a")), run(*both), run(*both, *trains)]
    assert [[(x.run, x.rank) for x in group.standings] for group in groups(reports)] == [
        [(2, 1), (3, 1)],
        [(0, None)],
        [(1, None)],
    ]


def test_a_case_that_one_machine_could_not_run_counts_for_none():
    (group,) = groups([run(case("a"), case("b", x)) for x in ("value", "skipped")])
    assert group.left_out == 1 and [x.scores["core"] for x in group.standings] == [(1, 1)] * 2
