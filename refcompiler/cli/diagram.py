"""Draws a partitioned graph as SVG: its parts in the order that they run, and what feeds each."""

import collections
import dataclasses
import textwrap
from typing import Any
from xml.etree import ElementTree

from torch.fx import Node

from refcompiler.ir import graphs
from refcompiler.partitioning import partitioner
from refcompiler.runtime.module import CompiledModule

_MARGIN, _GAP, _LINE, _WIDTH, _LANE = 12, 26, 16, 600, 14
_COLUMNS, _MAX_LINES = 78, 8
_TENSORRT, _PYTORCH, _ENDS = "#d9f0d3", "#fde0c5", "#eeeeee"


@dataclasses.dataclass(eq=False)
class _Box:
    colour: str
    lines: list[str]
    sources: list["_Box"]
    top: int = 0

    @property
    def bottom(self) -> int:
        return self.top + _LINE * len(self.lines) + _MARGIN


def draw(module: CompiledModule) -> bytes:
    boxes = _boxes(module)
    page = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    page.set("style", "background: white; font: 12px monospace; white-space: pre")

    def add(parent: Any, tag: str, **attributes: Any) -> Any:
        return ElementTree.SubElement(parent, tag, {k: str(v) for k, v in attributes.items()})

    head = add(page, "marker", id="head", markerWidth=8, markerHeight=8, refX=8, refY=4)
    head.set("orient", "auto")
    add(head, "path", d="M0 0L8 4L0 8z")
    lanes: list[int] = []  # for each vertical lane of arrows, the y down to which it is occupied
    for index, box in enumerate(boxes):
        box.top = boxes[index - 1].bottom + _GAP if index else _MARGIN
        size = {"width": _WIDTH, "height": box.bottom - box.top}
        add(page, "rect", x=_MARGIN, y=box.top, rx=6, fill=box.colour, stroke="#555", **size)
        for number, line in enumerate(box.lines, start=1):
            text = add(page, "text", x=2 * _MARGIN, y=box.top + _LINE * number + 2)
            text.text = "".join(x if x.isprintable() else "?" for x in line)
            text.set("font-weight", "bold" if number == 1 else "normal")
        for source in box.sources:
            if source is boxes[index - 1]:
                path = f"M{_MARGIN + _WIDTH // 2} {source.bottom}V{box.top}"
            else:
                lane = next((i for i, end in enumerate(lanes) if end < source.bottom), len(lanes))
                lanes[lane : lane + 1] = [box.top + _MARGIN]
                edge, across = _MARGIN + _WIDTH, _MARGIN + _WIDTH + _LANE * (lane + 2)
                path = f"M{edge} {source.bottom - 8}H{across}V{box.top + 8}H{edge}"
            add(page, "path", d=path, fill="none", stroke="#333").set("marker-end", "url(#head)")
    page.set("width", str(2 * _MARGIN + _WIDTH + _LANE * (len(lanes) + 1)))
    page.set("height", str(boxes[-1].bottom + _MARGIN))
    return ElementTree.tostring(page, "utf-8")


def _boxes(module: CompiledModule) -> list[_Box]:
    names = ", ".join(spec.name for spec in module.convention.signature.specs)
    boxes = [_Box(_ENDS, _fitted([f"inputs: {names}"]), [])]
    makers: dict[Node, list[_Box]] = {}
    reasons = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for op, _, reason in module.summary.fallbacks:
        reasons[op][reason] = None

    def in_pytorch(title: str, nodes: Any) -> list[str]:
        counts = collections.Counter(map(graphs.op_name, partitioner.operations(nodes)))
        known = [op for op in counts if op in reasons]
        return [title, *(f"{counts[op]} x {op}: {'; '.join(reasons[op])}" for op in known)]

    for node in module.graph.nodes:
        sources = list(dict.fromkeys(x for n in node.all_input_nodes for x in makers[n]))
        if node.op == "output":
            colour, lines = _ENDS, ["outputs"]
        elif (ops := module.summary.segments.get(node.target)) is not None:
            colour = _TENSORRT
            lines = [f"{node.target}: TensorRT", *(f"{n} x {op}" for op, n in ops.items())]
        elif node.op == "call_module":
            child = getattr(module, node.target)
            colour, lines = _PYTORCH, in_pytorch(f"{node.target}: PyTorch", child.graph.nodes)
        elif graphs.op_name(node) in reasons:
            colour, lines = _PYTORCH, in_pytorch("PyTorch", [node])
        else:
            makers[node] = boxes[:1] if node.op == "placeholder" else sources
            continue
        boxes.append(_Box(colour, _fitted(lines), sources))
        makers[node] = boxes[-1:]
    return boxes


def _fitted(lines: list[str]) -> list[str]:
    rest = [f"and {len(lines) - _MAX_LINES} more"] if len(lines) > _MAX_LINES else []
    kept = [*lines[:_MAX_LINES], *rest]
    return [
        part
        for line in kept
        for part in textwrap.wrap(line, _COLUMNS, subsequent_indent="    ", max_lines=3)
    ]
