"""What regressed and what was fixed between two runs."""

from collections.abc import Iterator
from typing import NamedTuple

from refcompiler.testing.outcomes import KINDS, SEVERITIES, Outcome
from refcompiler.testing.results import layout, scoring, summary
from refcompiler.testing.results.causes import likely_causes
from refcompiler.testing.results.merging import Content, ReportError, identity
from refcompiler.testing.results.report import Entry, is_failure, is_right, rank

REGRESSED, VANISHED, FIXED = "Regressed", "No longer run", "Fixed"
CHANGED, NEW_FAILURES = "Changed, but no worse", "New cases that fail"
_SECTIONS = (REGRESSED, VANISHED, FIXED, CHANGED, NEW_FAILURES)


class Change(NamedTuple):
    id: str
    old: Entry | None
    new: Entry | None


def verdict(old: Entry | None, new: Entry | None) -> str | None:
    """The section that a case belongs in, or None if nothing about it is worth a line."""
    if old is None:
        return NEW_FAILURES if new and is_failure(new) else None
    if new is None:
        return None if old["outcome"] == Outcome.SKIPPED else VANISHED
    before, after = Outcome(old["outcome"]), Outcome(new["outcome"])
    if Outcome.SKIPPED in (before, after) and before != after:
        # A skip is no result: it hides a fault without fixing it, and is no worse than a refusal.
        return REGRESSED if is_right(old) or after.is_fault else FIXED if is_right(new) else CHANGED
    if rank(new) > rank(old):
        return REGRESSED
    if before != after:
        return FIXED if is_right(new) else CHANGED
    if after is Outcome.WRONG and all("kind" in x and "severity" in x for x in (old, new)):
        return _between_wrongs(old, new)
    if is_right(new) and "dispatched" in old and "dispatched" in new:
        was_left, is_left = _left(old), _left(new)
        return REGRESSED if is_left > was_left else FIXED if is_left < was_left else None
    return None


def _left(case: Entry) -> set[str]:
    """The case's own ops that PyTorch ran, and "any" if it ran anything, such as a helper's op."""
    dispatched = {*case["dispatched"]}
    return dispatched and {"any", *dispatched.intersection(case.get("ops", ()))}


def _between_wrongs(old: Entry, new: Entry) -> str | None:
    steps = [
        order.index(new[field]) - order.index(old[field])
        for field, order in (("kind", KINDS), ("severity", SEVERITIES))
    ]
    if max(steps) > 0 or set(new.get("violates", ())) > set(old.get("violates", ())):
        return REGRESSED
    return CHANGED if any(steps) else None


class Diff:
    def __init__(self, old: Content, new: Content, only_common: bool = False) -> None:
        self._old, self._new, self._only_common = old, new, only_common
        before, after = ({case["id"]: case for case in x["cases"]} for x in (old, new))
        self._common, self._unshared = before.keys() & after.keys(), before.keys() ^ after.keys()
        if only_common and not self._common:
            raise ReportError("the runs have no case in common")
        self.sections: dict[str, list[Change]] = {name: [] for name in _SECTIONS}
        for case_id in sorted(self._common if only_common else {*before, *after}):
            change = Change(case_id, before.get(case_id), after.get(case_id))
            if section := verdict(change.old, change.new):
                self.sections[section].append(change)

    @property
    def losses(self) -> list[str]:
        """Each way in which the new run lost ground."""
        lost = [
            f"{summary.counted(len(self.sections[name]), 'case')} {name.lower()}"
            for name in (REGRESSED, VANISHED)
            if self.sections[name]
        ]
        return lost + ["the new run is incomplete"] * (not self._new["complete"])

    def lines(self, markdown: bool = False, limit: int | None = None) -> Iterator[str]:
        """`limit` is the most cases to list in a section."""
        heading, bullet = ("### ", "- ") if markdown else ("", "")
        fixed = summary.counted(len(self.sections[FIXED]), "case")
        lost = f"Lost ground: {', '.join(self.losses)}" if self.losses else "No ground lost"
        yield from (f"{'## ' * markdown}{lost}; {fixed} fixed", "")
        yield from (bullet + note for note in self._notes(markdown))
        if scores := self._scores():
            title = "score on the cases in both" if self._unshared else "score"
            yield from ("", *layout.table([[title, "old", "new"], *scores], markdown))
        for name, changes in self.sections.items():
            if changes:
                yield from ("", f"{heading}{name} ({len(changes):,})", *[""] * markdown)
                yield from _listing(changes, markdown, limit)
            if name == REGRESSED and (causes := self._causes(markdown)):
                yield from ("", f"{heading}Likely causes", *[""] * markdown)
                header = ["cases", "cause", "how", "such as"]
                yield from layout.table([header, *causes[:5]], markdown, [0])

    def _notes(self, markdown: bool) -> Iterator[str]:
        old, new = self._old, self._new
        for name, run in (("Old", old), ("New", new)):
            words = " ".join(filter(None, map(run.get, ("backend", "label", "date"))))
            count = summary.counted(len(run["cases"]), "case")
            cut_short = "" if run["complete"] else ", incomplete"
            yield f"{name}: {layout.literal(words, markdown)}, {count}{cut_short}"
        before, after = identity(old), identity(new)
        if "profiles" in old and "profiles" in new:
            before["profiles"], after["profiles"] = (" ".join(x["profiles"]) for x in (old, new))
        if ("selected_by" in old and "selected_by" in new) or old["tier"] != new["tier"]:
            before["selection"], after["selection"] = map(summary.selection, (old, new))
        for name in dict.fromkeys([*before, *after]):
            if (pair := (before.get(name, ""), after.get(name, "")))[0] != pair[1]:
                what, was, now = (layout.literal(x or "none", markdown) for x in (name, *pair))
                yield f"They differ in {what}: {was}, then {now}"
        if self._unshared and self._only_common:
            yield f"Only the cases in both runs are compared: {len(self._common):,}"
        elif self.sections[VANISHED]:
            yield "A case that is no longer run is lost ground. If that is meant, give --common"
        if "dispatch" in {*old["unobserved"], *new["unobserved"]}:
            yield "Acceleration was not observed in both runs, and is not compared"

    def _scores(self) -> list[list[str]]:
        """Both runs are scored on the cases that they share."""
        old, new = (scoring.scores(x, self._unshared) for x in (self._old, self._new))
        blank = (scoring.NOT_CLAIMED, scoring.Score(0, 0))
        return [
            [name, summary.with_counts(old[name]), summary.with_counts(new[name])]
            for name in old
            if new and not (old[name] in blank and new[name] in blank)
        ]

    def _causes(self, markdown: bool) -> list[list[str]]:
        """Why cases regressed, judged against those that are still right."""
        regressed = [change.new for change in self.sections[REGRESSED] if change.new]
        right = [case for case in self._new["cases"] if is_right(case)]
        return [
            [
                str(len(cause.cases)),
                layout.literal(layout.one_line(cause.title, 100), markdown),
                layout.literal(cause.traits, markdown),
                layout.literal(layout.one_line(cause.example["id"]), markdown),
            ]
            for cause in likely_causes([*filter(is_failure, regressed), *right])
        ]


def _listing(changes: list[Change], markdown: bool, limit: int | None) -> Iterator[str]:
    rows = [["case", "old", "new", "message"]]
    for change in sorted(changes, key=lambda x: -rank(x.new) if x.new else 0)[:limit]:
        new = change.new or {}
        message = new.get("message", "").strip().partition("\n")[0]
        if new.get("kind") == "value" and new.get("error", 0) > new.get("bound", 0):
            message = f"error {new['error']:.2g}, bound {new.get('bound', 0):.2g}: {message}"
        states = _state(change.old, change.new), _state(change.new, change.old)
        cells = (change.id, *states, layout.one_line(message, 100))
        rows.append([layout.literal(cell, markdown) for cell in cells])
    yield from layout.table(rows, markdown)
    if rest := len(changes) + 1 - len(rows):
        yield from (*[""] * markdown, f"and {rest:,} more, which --all lists")


def _state(case: Entry | None, other: Entry | None) -> str:
    """A case's outcome, with whatever sets it apart from the other run's."""
    if case is None:
        return "not run"
    is_alike = other is not None and other["outcome"] == case["outcome"]
    details = [case[field] for field in ("kind", "severity") if field in case]
    if is_alike and is_right(case):
        left = ", ".join(case.get("dispatched", ()))
        details.append(layout.one_line(f"PyTorch ran {left}", 60) if left else "accelerated")
    elif is_alike:
        details += case.get("violates", ())
    return case["outcome"] + (f" ({', '.join(details)})" if details else "")
