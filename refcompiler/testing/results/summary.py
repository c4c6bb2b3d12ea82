"""A run's outcomes by area, as lines for a terminal."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from refcompiler.testing.results.report import totals

BLIND_SPOTS = {
    "calls": "whether the backend was called",
    "fallbacks": "whether it left ops to PyTorch",
    "segments": "its segments",
}


def by_area(cases: Collection[Mapping[str, Any]]) -> Iterator[str]:
    areas = defaultdict(list)
    for case in cases:
        areas[case["id"].partition("/")[0]].append(case)
    outcomes = list(totals(cases))
    rows = [["area", "cases", *outcomes, "score"]]
    for area, members in [*sorted(areas.items()), ("all", cases)]:
        counts = totals(members)
        # Rounded down, so that 100% means every case.
        score = f"{counts.get('passed', 0) * 100 // max(len(members), 1)}%"
        rows.append([area, str(len(members)), *(str(counts.get(o, ".")) for o in outcomes), score])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def blind_spots(unobserved: Collection[str]) -> str:
    spots = "; ".join(text for name, text in BLIND_SPOTS.items() if name in unobserved)
    return f"Not observable, and so not checked: {spots}." if spots else ""
