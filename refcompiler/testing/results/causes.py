"""Groups a run's failures by their likely cause.

Exceptions and refusals are grouped by their message. Wrong results say nothing of their cause, so
they are grouped by an op that failing cases run and right ones seldom do.
"""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from refcompiler.testing.oracle import dispatch
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.requirements import CORE, TITLES, profile_of
from refcompiler.testing.results.report import Entry, badness, is_failure, is_right, traits

_Key = TypeVar("_Key", bound=Hashable)

# These kinds come from how a backend returns or partitions, whatever the ops.
STRUCTURAL = ("alias", "segment")
# A fault is put down to a whole dtype or requirement only if this many ops show it by themselves.
_MANY_OPS = 6
# What varies between the messages of one cause, and what stands in for it.
_VARYING = [
    (r"^(\[\w+\] )?(call \d+: )?", ""),
    (r"(?<![\w.])(/[\w.+-]+){2,}", "PATH"),
    (r"\b0x[0-9a-f]+|(?<![A-Za-z\d])-?\d+(\.\d+)?(e[-+]?\d+)?(?![A-Za-z\d])", "N"),
    (r"\bN(, N)+\b", "N"),
]


@dataclasses.dataclass
class Cause:
    title: str
    cases: list[Entry]
    op: str = ""  # the op to blame, if there is one
    is_remainder: bool = False  # its cases have only their kind in common

    @property
    def example(self) -> Entry:
        """Of the worst cases, the one with fewest ops. A contract lists none, and cannot shrink."""
        return max(self.cases, key=lambda x: (badness(x), "ops" in x, -len(x.get("ops", ()))))

    @property
    def traits(self) -> str:
        commonest = {field: self._commonest(field) for field in ("kind", "stage")}
        return traits({**self.example, **commonest})

    @property
    def violates(self) -> list[str]:
        return sorted({number for case in self.cases for number in case.get("violates", ())})

    def _commonest(self, field: str) -> str:
        counts = Counter(case[field] for case in self.cases if field in case)
        return " or ".join(value for value, _ in counts.most_common(2))


class _Suspect(NamedTuple):
    """What some cases have in common: an op, an op in a dtype, a dtype or a requirement."""

    op: str = ""
    dtype: str = ""
    requirement: str = ""


def likely_causes(cases: Collection[Entry]) -> list[Cause]:
    """The causes of every fault and refusal, worst first. A case has exactly one."""
    evidence = Evidence(cases)
    found: list[Cause] = []
    for outcome, failed in _grouped(filter(is_failure, cases), lambda x: x["outcome"]).items():
        explain = _of_wrong_results if outcome == Outcome.WRONG else _of_messages
        found += explain(failed, evidence)
    return sorted(found, key=lambda x: (-_urgency(x), x.is_remainder, -len(x.cases), x.title))


def _urgency(cause: Cause) -> int:
    """An exception ranks with a major `wrong`, and a crash or a hang with a critical one."""
    levels = {"unsupported": 0, "minor": 1, "major": 2, "error": 2}
    return levels.get(cause.example.get("severity", cause.example["outcome"]), 3)


class Evidence:
    """What a run's right cases say about each op."""

    def __init__(self, cases: Collection[Entry]) -> None:
        right = [case for case in cases if is_right(case)]
        self._right = Counter(x for case in right for x in _suspects(case, "requirements"))
        self._all_right = len(right)
        self._moves = set(filter(_only_moves, {op for x in cases for op in x.get("ops", ())}))

    def right(self, suspect: _Suspect) -> int:
        """How many right cases share it. Every case is held to the core's requirements."""
        is_core = suspect.requirement and profile_of(suspect.requirement) == CORE
        return self._all_right if is_core else self._right[suspect]

    def weight(self, suspect: _Suspect, failures: int) -> tuple[float, bool, bool, bool]:
        """Greater for a suspect that explains more, and is seldom right. Ties go to a plain op."""
        share = failures / (failures + self.right(suspect))
        computes = suspect.op not in self._moves
        return failures * share**2, bool(suspect.op), not suspect.dtype, computes

    def sole_op(self, case: Entry) -> str:
        """The case's only op, not counting views and copies beside it; or else ""."""
        ops = list(case.get("ops", ()))
        ops = [op for op in ops if op not in self._moves] or ops
        return ops[0] if len(ops) == 1 else ""


def _only_moves(op: str) -> bool:
    try:
        return not dispatch.computes(op)
    except (AttributeError, TypeError, ValueError):  # a report may hold any text as an op's name
        return False


def _suspects(case: Entry, requirements: str) -> set[_Suspect]:
    pairs = [(op, dtype) for op, dtypes in case.get("ops", {}).items() for dtype in ("", *dtypes)]
    return {
        *(_Suspect(op, dtype) for op, dtype in pairs),
        *(_Suspect(dtype=dtype) for _, dtype in pairs if dtype),
        *(_Suspect(requirement=number) for number in case.get(requirements, ())),
    }


def _grouped(cases: Iterable[Entry], key: Callable[[Entry], _Key]) -> dict[_Key, list[Entry]]:
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return groups


def _of_wrong_results(failed: Sequence[Entry], evidence: Evidence) -> Iterator[Cause]:
    left = {case["id"]: case for case in failed}
    searched = [case for case in failed if case.get("kind") not in STRUCTURAL]
    blamed: dict[_Suspect, list[Entry]] = defaultdict(list)
    dtypes = defaultdict(set)
    for suspect, cases in _cover(searched, evidence):
        whole = _Suspect(suspect.op) if suspect.op else suspect
        blamed[whole] += [left.pop(case["id"]) for case in cases]
        dtypes[whole].add(suspect.dtype)
    # An op that is wrong only for some arguments mostly passes, but it fails when it runs alone.
    for case in searched:
        if case["id"] in left and (op := evidence.sole_op(case)):
            blamed[_Suspect(op)].append(left.pop(case["id"]))
            dtypes[_Suspect(op)].add("")
    for suspect, cases in blamed.items():
        title = suspect.op or "many ops"
        if "" not in dtypes[suspect]:
            title += f" in {', '.join(sorted(dtypes[suspect]))}"
        if suspect.requirement:
            title += f" ({TITLES.get(suspect.requirement, suspect.requirement)})"
        yield Cause(title, cases, suspect.op)
    for kind, cases in _grouped(left.values(), lambda case: case.get("kind", "")).items():
        op = _shared_op(cases, Counter(x for case in cases for x in case.get("ops", ())), evidence)
        title = op or f"{kind} faults that no one op explains".lstrip()
        yield Cause(title, cases, op, is_remainder=not op and kind not in STRUCTURAL)


def _cover(failed: Sequence[Entry], evidence: Evidence) -> Iterator[tuple[_Suspect, list[Entry]]]:
    """Blame the weightiest suspect for its cases, then the weightiest for the rest, and so on."""
    members: dict[_Suspect, set[int]] = defaultdict(set)
    for index, case in enumerate(failed):
        for suspect in _suspects(case, "violates"):
            members[suspect].add(index)
    sole_ops = [evidence.sole_op(case) for case in failed]

    def is_credible(suspect: _Suspect, cases: set[int]) -> bool:
        if len(cases) < max(evidence.right(suspect), 2):
            return False
        return bool(suspect.op) or len({sole_ops[index] for index in cases} - {""}) >= _MANY_OPS

    while members := {x: cases for x, cases in members.items() if is_credible(x, cases)}:
        best = max(members, key=lambda x: (evidence.weight(x, len(members[x])), x))
        taken = members[best]
        yield best, [failed[index] for index in sorted(taken)]
        members = {suspect: cases - taken for suspect, cases in members.items()}


def _of_messages(failed: Sequence[Entry], evidence: Evidence) -> Iterable[Cause]:
    failures = Counter(op for case in failed for op in case.get("ops", ()))
    found: dict[str, Cause] = {}
    groups = _grouped(failed, _normalised)
    for message, cases in sorted(groups.items(), key=lambda pair: -len(pair[1])):
        op = _shared_op(cases, failures, evidence)
        title = _headline(cases[0]) if len(set(map(_headline, cases))) == 1 else message
        # One op's failures are one cause, under their commonest message.
        cause = Cause(title if names(title, op) or not op else f"{op}: {title}", [], op)
        found.setdefault(op or message, cause).cases += cases
    return found.values()


def _shared_op(cases: Sequence[Entry], failures: Counter[str], evidence: Evidence) -> str:
    """An op that all of these cases run, if their message names it or it mostly fails."""
    known = [set(case["ops"]) for case in cases if case.get("ops")]
    shared = sorted(set.intersection(*known)) if known else []
    named = [op for op in shared if names(_headline(cases[0]), op)]
    alone = set(map(evidence.sole_op, cases))
    likely = [op for op in shared if op in alone or failures[op] > evidence.right(_Suspect(op)) + 1]
    candidates = named if len(named) == 1 else likely
    return max(candidates, key=lambda op: evidence.weight(_Suspect(op), failures[op]), default="")


def names(message: str, op: str) -> bool:
    """Whether a message names an op, as aten.add, aten::add or aten_add."""
    namespace, _, name = map(re.escape, op.partition("."))
    return bool(re.search(rf"\b{namespace}(\.|::|_){name}\b", message))


def _headline(case: Entry) -> str:
    first = case.get("message", "").strip().partition("\n")[0]
    return re.sub(*_VARYING[0], first) or "no message"


def _normalised(case: Entry) -> str:
    message = _headline(case)
    for pattern, placeholder in _VARYING[1:]:
        message = re.sub(pattern, placeholder, message)
    return message
