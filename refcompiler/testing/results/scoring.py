"""A run's correctness in each profile, its acceleration, and which runs may be ranked together.

docs/reports.md gives the rules.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.requirements import CORE, PROFILES, TRAINING, profile_of
from refcompiler.testing.results.report import Entry, is_right

ACCELERATION = "acceleration"
NOT_CLAIMED, NOT_OBSERVED = "not claimed", "not observed"


class Score(NamedTuple):
    right: int
    total: int

    @property
    def share(self) -> float:
        return self.right / max(self.total, 1)

    def __str__(self) -> str:
        # Rounded down, so that 100% means every case.
        return f"{self.right * 1000 // self.total / 10:g}%" if self.total else "no cases"


# By profile, and last the acceleration. A string says why there is no score.
Scores = dict[str, Score | str]


def scores(report: Mapping[str, Any], leaving_out: Collection[str] = ()) -> Scores:
    """Empty for a report from a release that had no profiles."""
    if "profiles" not in report:
        return {}
    claimed = report["profiles"]
    cases = [
        case
        for case in report["cases"]
        if _main_profile(case) in claimed
        and not (_is_environments_skip(case) or case["id"] in leaving_out)
    ]
    found: Scores = {
        name: _correctness(cases, name) if name in claimed else NOT_CLAIMED for name in PROFILES
    }
    is_blind = "dispatch" in report["unobserved"]
    return {**found, ACCELERATION: NOT_OBSERVED if is_blind else _acceleration(cases)}


def _cited_profiles(case: Entry) -> list[str]:
    return [profile_of(number) for number in case.get("requirements", ())] or [CORE]


def _main_profile(case: Entry) -> str:
    return _cited_profiles(case)[0]


def _is_environments_skip(case: Entry) -> bool:
    return case["outcome"] == Outcome.SKIPPED and not case.get("unclaimed")


def _correctness(cases: Iterable[Entry], profile: str) -> Score:
    verdicts = []
    for case in cases:
        violated = {profile_of(number) for number in case.get("violates", ())}
        if profile in _cited_profiles(case) or profile in violated - {CORE}:
            is_elsewhere = bool(violated) and violated.isdisjoint({CORE, profile})
            verdicts.append(is_right(case) or (case["outcome"] == Outcome.WRONG and is_elsewhere))
    return Score(sum(verdicts), len(verdicts))


def _acceleration(cases: Iterable[Entry]) -> Score | str:
    # A case that was skipped or crashed may have no `ops`. It counts, or failing early would pay.
    computing = [
        case
        for case in cases
        if _main_profile(case) == CORE
        and (case.get("computes") or not (case.get("ops") or is_right(case)))
    ]
    passed = [case for case in computing if case["outcome"] == Outcome.PASSED]
    unseen = sum("dispatched" not in case for case in passed)
    if passed and unseen == len(passed):
        return NOT_OBSERVED
    return Score(sum(case.get("dispatched") == [] for case in passed), len(computing) - unseen)


class Standing(NamedTuple):
    run: int  # its index among the reports
    scores: Scores
    rank: int | None
    why_unranked: str


class Group(NamedTuple):
    """Runs of the same cases, best first."""

    cases: int
    left_out: int  # the cases that some run's environment skipped, which count for none
    standings: list[Standing]


def groups(reports: Sequence[Mapping[str, Any]]) -> list[Group]:
    """The runs, grouped by their cases. Groups that have a ranking come first, then the largest."""
    alike: dict[tuple[bool, frozenset[str]], dict[int, Mapping[str, Any]]] = {}
    # Only a backend that claims training is given its cases, so they do not set it apart. Nor does
    # a case that could not even be built, which may be one of them but cites nothing.
    optional = {
        case["id"]
        for report in reports
        if "profiles" in report
        for case in report["cases"]
        if _main_profile(case) == TRAINING
        or (_is_environments_skip(case) and "requirements" not in case)
    }
    for index, report in enumerate(reports):
        ids = frozenset(case["id"] for case in report["cases"]) - optional
        alike.setdefault(("profiles" in report, ids), {})[index] = report
    found = [_group(runs) for runs in alike.values()]
    return sorted(found, key=lambda group: (group.standings[0].rank is None, -group.cases))


def _group(runs: Mapping[int, Mapping[str, Any]]) -> Group:
    cases = [case for report in runs.values() for case in report["cases"]]
    left_out = {
        case["id"]
        for report in runs.values()
        for case in report["cases"]
        if _is_environments_skip(case) and _main_profile(case) in report.get("profiles", ())
    }
    scored_as = {index: scores(report, left_out) for index, report in runs.items()}
    excuses = {index: _why_unranked(runs[index], own) for index, own in scored_as.items()}
    merits = {
        index: [x.share if isinstance(x, Score) else 0 for x in map(own.get, (ACCELERATION, CORE))]
        for index, own in scored_as.items()
    }
    ranked = [merits[index] for index in runs if not excuses[index]]
    standings = [
        Standing(
            index,
            scored_as[index],
            None
            if excuses[index] or len(runs) == 1
            else 1 + sum(other > merits[index] for other in ranked),
            excuses[index],
        )
        for index in runs
    ]
    # The unranked keep the order in which they were given, but one that does no work goes last.
    standings.sort(key=lambda x: (x.rank is None, x.rank or 0, x.why_unranked == _IDLE))
    return Group(len({case["id"] for case in cases}), len(left_out), standings)


_IDLE = "it accelerates no case"


def _why_unranked(report: Mapping[str, Any], own: Scores) -> str:
    if not own:
        return "its report is from a release without profiles"
    if not report["complete"]:
        return "the run is incomplete"
    acceleration = own[ACCELERATION]
    if isinstance(acceleration, str):
        return "its acceleration was not observed"
    return "" if acceleration.right else _IDLE
