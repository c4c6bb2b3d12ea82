"""Which ops a backend runs in which dtypes, and which models the others block."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.results.causes import STRUCTURAL, Cause, Evidence, names
from refcompiler.testing.results.report import Entry, is_right

OK, PARTLY, UNKNOWN, UNCLAIMED = "ok", "partly", "?", "unclaimed"
_BLAMELESS = {OK, UNKNOWN, UNCLAIMED}  # these do not show that an op is missing
_MODEL_AREAS = ("models", "architectures", "dynamic-models", "model")
_USUAL_DTYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "bool")
# What a case can show of an op, from the least telling to the most.
_SIGNS = (UNKNOWN, UNCLAIMED, *(x.value for x in list(Outcome)[2:]))


class Row(NamedTuple):
    op: str
    states: dict[str, str]  # by dtype
    models: list[str]  # those that it keeps from running right and wholly in the backend
    cases: int  # how many cases it is blamed for

    @property
    def is_missing(self) -> bool:
        """Whether the run shows that the backend lacks it, at least in part."""
        return not set(self.states.values()) <= _BLAMELESS


def table(cases: Collection[Entry], causes: Sequence[Cause]) -> list[Row]:
    """A row for each op. Those that block the most models come first, then the most cases."""
    evidence = Evidence(cases)
    blame = {case["id"]: cause.op for cause in causes for case in cause.cases}
    signs: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    against = defaultdict(set)
    for case in cases:
        culprit = blame.get(case["id"]) or evidence.sole_op(case)
        for op, sign in _signs(case, culprit):
            for dtype in case["ops"][op] or ["none"]:
                signs[op][dtype].add(sign)
            if sign not in _BLAMELESS:
                against[op].add(case["id"])
    models = [
        case
        for case in cases
        if case["id"].partition("/")[0] in _MODEL_AREAS
        and case["outcome"] != Outcome.SKIPPED
        and (case["outcome"] != Outcome.PASSED or case.get("dispatched"))
    ]
    rows = []
    for op, seen in signs.items():
        states = {dtype: _state(own) for dtype, own in seen.items()}
        # A model stops at its first missing op, but would stop at these too.
        absent = {dtype for dtype, state in states.items() if state in _SIGNS[2:]}
        blocked = {
            "/".join(case["id"].split("/")[:2])  # one model, whatever its dtype and shapes
            for case in models
            if case["id"] in against[op] or absent.intersection(case.get("ops", {}).get(op, ()))
        }
        rows.append(Row(op, states, sorted(blocked), len(against[op])))
    return sorted(rows, key=lambda row: (-len(row.models), -row.cases, row.op))


def _signs(case: Entry, culprit: str) -> Iterator[tuple[str, str]]:
    """What one case shows of each of its ops."""
    ops, outcome = case.get("ops", {}), case["outcome"]
    if outcome == Outcome.SKIPPED:
        yield from ((op, UNCLAIMED) for op in ops if case.get("unclaimed"))
    elif is_right(case):
        left = {*case.get("dispatched", ())}
        if outcome == Outcome.FALLBACK:
            left |= {op for op in ops if names(case.get("message", ""), op)}
        # PyTorch may have run an op's decomposition, which does not say whose it is.
        is_unclear = not left <= ops.keys() or (outcome == Outcome.FALLBACK and not left)
        for op in ops:
            is_left = op in left or (is_unclear and op == culprit)
            yield op, Outcome.FALLBACK.value if is_left else UNKNOWN if is_unclear else OK
    else:
        is_about_ops = case.get("kind") not in STRUCTURAL
        yield from ((op, outcome if op == culprit and is_about_ops else UNKNOWN) for op in ops)


def _state(signs: set[str]) -> str:
    telling = signs - {UNKNOWN, UNCLAIMED}
    if len(telling) > 1 and telling & {OK, Outcome.FALLBACK.value}:
        return PARTLY
    return OK if OK in telling else max(signs, key=_SIGNS.index)


def dtypes_of(rows: Sequence[Row], everything: bool = False) -> list[str]:
    """The table's columns: the usual dtypes, and any other in which some op is missing."""
    cells = [cell for row in rows for cell in row.states.items()]
    rare = {dtype for dtype, state in cells if everything or state not in _BLAMELESS}
    usual = [dtype for dtype in _USUAL_DTYPES if any(dtype in row.states for row in rows)]
    return [*usual, *sorted(rare.difference(usual))]
