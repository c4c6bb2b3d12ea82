"""A run's figures, as Markdown tables that read well in a terminal too."""

import statistics
from collections.abc import Iterator, Sequence

from refcompiler.testing.benchmark.generation import FIRST_TOKEN, NEXT_TOKEN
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
            ["Median / queued, ms (error)", *names],
            [[workload, *(_cell(own.get(x)) for x in names)] for workload, own in grid.items()],
        )
        yield from _decoding(grid)
    if own := [row for row in rows if row.role == TESTED and row.is_latency]:
        yield from _details(own)
        yield from _against_each(own, grid)
        yield from _ratios(own, grid)
    if staged := [row for row in rows if not row.is_latency]:
        yield from _stages(staged)


def _cell(row: Row | None) -> str:
    if row is None:
        return "-"
    error = "-" if row.figures.get("error") is None else f"{row.figures['error']:.1e}"
    return f"{_figure(row.median, 1e3)} / {_figure(row.queued, 1e3)} ({error})"


def _decoding(grid: dict[str, dict[str, Row]]) -> Iterator[str]:
    for workload, steps in grid.items():
        model, _, point = workload.rpartition("/")
        if point != NEXT_TOKEN:
            continue
        prompts, lines = grid.get(f"{model}/{FIRST_TOKEN}", {}), []
        for name, row in steps.items():
            times = prompts[name].median if name in prompts else None, row.median, row.queued
            others = map(row.figures.get, ("added_memory", "compile_cold"))
            lines.append(
                [name, *(_figure(x, 1e3) for x in times), *(_figure(x, 1) for x in others)]
            )
        columns = "first token, ms", "next token", "queued", "added memory / weights", "cold, s"
        yield from _table([model, *columns], lines)


def _against_each(own: Sequence[Row], grid: dict[str, dict[str, Row]]) -> Iterator[str]:
    """The table of the tested backend's times as ratios to each other variant's."""
    pairs: dict[str, list[tuple[Row, Row]]] = {}
    for row in own:
        for other in grid[row.workload].values():
            if other is not row:
                pairs.setdefault(other.variant, []).append((row, other))

    def cells(ratios: dict[str, float]) -> list[str]:
        if not ratios:
            return ["-", "-"]
        worst = max(ratios, key=ratios.__getitem__)
        return [f"{statistics.geometric_mean(ratios.values()):.2f}", f"{worst} {ratios[worst]:.2f}"]

    columns = "rows", "synchronised: geometric mean", "worst", "queued: geometric mean", "worst"
    return _table(
        [f"{own[0].variant}, over", *columns],
        [
            [
                name,
                str(len(found)),
                *cells({a.workload: a.median / b.median for a, b in found}),
                *cells(
                    {a.workload: a.queued / b.queued for a, b in found if a.queued and b.queued}
                ),
            ]
            for name, found in pairs.items()
        ],
    )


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
    ratios: dict[str, list[tuple[float | None, ...]]] = {}
    for row in own:
        backends: dict[str, list[Row]] = {}
        for each in grid[row.workload].values():
            backends.setdefault(_backend(each), []).append(each)
        ours = backends.pop(name)
        best = min(each.median for each in ours)
        for peer, runs in backends.items():
            fastest = min(each.median for each in runs)
            cold = [each.figures.get("compile_cold") or 0 for each in (row, *runs)]
            compiling = cold[0] / min(cold[1:]) if all(cold) else None
            queued = [min(each.queued or 0 for each in side) for side in (ours, runs)]
            best_queued = queued[0] / queued[1] if all(queued) else None
            found = row.median / fastest, best / fastest, best_queued, compiling
            ratios.setdefault(peer, []).append(found)

    def cells(column: Sequence[float | None]) -> list[str]:
        known = [x for x in column if x]
        return [f"{f(known):.2f}" if known else "-" for f in (statistics.geometric_mean, max)]

    return _table(
        [
            f"{own[0].variant}, as a ratio to",
            *("rows", "geometric mean", "worst row", "with its best options: mean", "worst"),
            *("those queued: mean", "worst", "cold compile: mean", "worst"),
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
