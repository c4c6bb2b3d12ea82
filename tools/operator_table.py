"""Writes docs/operator-table.md from the registry: python -m tools.operator_table"""

from pathlib import Path

import torch

import refcompiler.conversion  # noqa: F401 (fills the registry)
from conformance.ops import aten_calls
from refcompiler.lowering.decompositions.table import decompositions
from refcompiler.support import registry

PATH = Path(__file__).parents[1] / "docs" / "operator-table.md"
TORCH = "2.13"
KINDS = {"floats": registry.FLOATS, "integers": registry.INTEGERS, "bool": {torch.bool}}


def row(name, op):
    if reason := aten_calls.why_not_inference(name):
        return f"PyTorch: {reason}", ""
    decomposes = op in decompositions(False) or op._can_decompose()
    if (entry := registry.CONVERTERS.get(op)) is not None:
        dtypes = ", ".join(kind for kind, members in KINDS.items() if members <= entry.dtypes)
        limited = entry.check or entry.results
        return "converter" + (", else decomposition" if decomposes and limited else ""), dtypes
    if name.startswith("sym_"):
        return "folding", ""
    return "decomposition", ""


def render():
    core = aten_calls.core_overloads()
    others = {op.__name__: op for op in registry.CONVERTERS if op.namespace == "aten"}
    others = {name: others[name] for name in sorted(others.keys() - core.keys())}
    count = sum(not aten_calls.why_not_inference(name) for name in core)
    lines = [
        "# Operator table",
        "",
        f"Written by `python -m tools.operator_table`, with torch {TORCH}.",
        f"Of the {len(core)} Core ATen overloads, {count} run in TensorRT.",
        "Each has a conformance case in the area `core-aten` that shows it.",
        "[Operators](operators.md) lists the arguments that are declined. A converter's dtypes are",
        "those of the op's first tensor, where PyTorch has a kernel for them.",
    ]
    for title, ops in (("Core ATen", core), ("Other ops with a converter", others)):
        lines += ["", f"## {title}", "", "| Overload | Runs by | Dtypes |", "|---|---|---|"]
        lines += [f"| `{name}` | {' | '.join(row(name, op))} |" for name, op in ops.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(render(), encoding="utf-8")
