"""Draws a run's latencies. It needs matplotlib, which is the `chart` extra."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from refcompiler.files import replace_file
from refcompiler.testing.benchmark import tables
from refcompiler.testing.benchmark.runs import Row

_COLUMNS = 2


def write(path: Path, rows: Sequence[Row], title: str) -> None:
    picture = io.BytesIO()
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}):
        _draw(rows, title).savefig(picture, format=path.suffix[1:])
    replace_file(path, picture.getvalue())


def _draw(rows: Sequence[Row], title: str) -> Figure:
    """One panel for each workload, since their times lie orders of magnitude apart."""
    grid, names = tables.latencies(rows), tables.variants(rows)
    lines = -(-len(grid) // _COLUMNS)
    figure = Figure((10, 0.4 + lines * (0.55 + 0.2 * len(names))), layout="constrained")
    figure.suptitle(title)
    panels = list(figure.subplots(lines, _COLUMNS, sharey=True, squeeze=False).flat)
    for panel, (workload, own) in zip(panels, grid.items(), strict=False):
        times = [own[name].median * 1e3 if name in own else 0 for name in names]
        bars = panel.barh(names, times, color=[f"C{index}" for index in range(len(names))])
        panel.bar_label(bars, [f"{x:.3g} ms" if x else "no result" for x in times], padding=3)
        panel.set(xlim=(0, 1.25 * max(times)), ylim=(len(names) - 0.5, -0.5), xticks=[])
        panel.set_title(workload, loc="left")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel in panels[len(grid) :]:
        panel.set_visible(False)
    return figure
