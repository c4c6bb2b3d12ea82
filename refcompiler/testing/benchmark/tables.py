"""A run's figures, as Markdown tables that read well in a terminal too."""

import statistics
from collections.abc import Iterator, Sequence

from refcompiler.testing.benchmark.runs import Row
from refcompiler.testing.benchmark.variants import TESTED


def latencies(rows: Sequence[Row]) -> dict[str, dict[str, Row]]:
    """The latency rows, keyed by workload and then by variant."""
    found: dict[str, dict[str, Row]] = {}
    for row in rows:
        if row.is_latency:
            found.setdefault(row.workload, {})[row.variant] = row
    return found


def variants(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(row.variant for row in rows if row.is_latency))


def summary(rows: Sequence[Row]) -> Iterator[str]:
    if grid := latencies(rows):
        names = variants(rows)
        yield from _table(
            ["Median, ms", *names],
            [
                [workload, *(_figure(own[x].median if x in own else None, 1e3) for x in names)]
                for workload, own in grid.items()
            ],
        )
    if own := [row for row in rows if row.role == TESTED and row.is_latency]:
        yield from _details(own)
        yield from _ratios(own, grid)
    if staged := [row for row in rows if not row.is_latency]:
        yield from _stages(staged)


def _details(rows: Sequence[Row]) -> Iterator[str]:
    columns = {
        "p99, ms": ("p99", 1e3),
        "device, ms": ("device_time", 1e3),
        "cold, s": ("compile_cold", 1),
        "cached, s": ("compile_cached", 1),
        "peak, MiB": ("peak_memory", 2**-20),
        "segments": ("segments", 1),
    }
    return _table(
        [rows[0].variant, *columns],
        [
            [row.workload, *(_figure(row.figures.get(k), unit) for k, unit in columns.values())]
            for row in rows
        ],
    )


def _ratios(own: Sequence[Row], grid: dict[str, dict[str, Row]]) -> Iterator[str]:
    """The table of the tested backend's times as ratios to each other backend's.

    A backend that ran with several sets of options is represented by its fastest on each workload.
    """
    name = _backend(own[0])
    ratios: dict[str, list[tuple[float, float, float | None]]] = {}
    for row in own:
        backends: dict[str, list[Row]] = {}
        for each in grid[row.workload].values():
            backends.setdefault(_backend(each), []).append(each)
        best = min(each.median for each in backends.pop(name))
        for peer, runs in backends.items():
            fastest = min(each.median for each in runs)
            cold = [each.figures.get("compile_cold") or 0 for each in (row, *runs)]
            compiling = cold[0] / min(cold[1:]) if all(cold) else None
            ratios.setdefault(peer, []).append((row.median / fastest, best / fastest, compiling))

    def cells(column: Sequence[float | None]) -> list[str]:
        known = [x for x in column if x]
        return [f"{f(known):.2f}" if known else "-" for f in (statistics.geometric_mean, max)]

    return _table(
        [
            f"{own[0].variant}, as a ratio to",
            *("rows", "geometric mean", "worst row", "with its best options: mean", "worst"),
            *("cold compile: mean", "worst"),
        ],
        [
            [
                peer,
                str(len(found)),
                *(x for column in zip(*found, strict=True) for x in cells(column)),
            ]
            for peer, found in ratios.items()
        ],
    )


def _backend(row: Row) -> str:
    return row.variant.partition(",")[0]


def _stages(rows: Sequence[Row]) -> Iterator[str]:
    def cells(row: Row) -> list[float]:
        return [*row.figures["stages"].values(), row.median, row.figures["peak_memory"] / 2**20]

    lines = [[row.workload, *(_figure(x, 1) for x in cells(row))] for row in rows]
    if len(rows) > 1:
        pairs = zip(cells(rows[-1]), cells(rows[0]), strict=True)
        lines.append(["growth", *(f"{large / small:.1f}x" for large, small in pairs)])
    return _table(["Compile stages, s", *rows[0].figures["stages"], "all", "peak, MiB"], lines)


def _figure(value: float | None, unit: float) -> str:
    if value is None:
        return "-"
    return f"{value * unit:.0f}" if value * unit >= 100 else f"{value * unit:.3g}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if not rows:
        return
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    for name, *cells in (head, ["-" * width for width in widths], *rows):
        yield f"| {' | '.join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |"
    yield ""
