"""Turns a variant of a template into a Python function of its operands."""

import ast
import contextlib
import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler.testing.cases import Random
from refcompiler.testing.templates import operands
from refcompiler.testing.templates.operands import Operand
from refcompiler.testing.templates.parsing import OPERANDS, Variant, is_call, replaced

CONSTANTS = {
    "inf": math.inf,
    "nan": math.nan,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "c64": torch.complex64,
    "b8": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}
MODULES = {"math": math, "torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten}
# The views that the layout axis takes in the graph. The other layouts are only for arguments.
VIEW_LAYOUTS = ["transposed", "channels_last", "sliced", "stepped", "expanded"]


@dataclasses.dataclass(frozen=True)
class Setting:
    """One point on the axes of dtype, size and layout."""

    dtype: torch.dtype = torch.float32
    size: int = 7  # the template's `n`
    # The first operand's. Each further one takes the next of `VIEW_LAYOUTS`, so that they differ.
    layout: str | None = None

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return ", ".join(filter(None, [dtype, f"n={self.size}", self.layout]))


class Program:
    """A variant at one setting. Each operand in its text becomes an argument of `function`."""

    def __init__(
        self, variant: Variant, setting: Setting, device: torch.device, is_twin: bool = False
    ) -> None:
        """A twin repeats another program on the same inputs, with weights of its own."""
        self.variant, self.setting, self._device, self._is_twin = variant, setting, device, is_twin
        self._nodes = [node for statement in variant.statements for node in _operands_in(statement)]
        self.operands = self._evaluate(0)
        self.names = [f"operand{index}" for index in range(len(self._nodes))]

    @property
    def label(self) -> str:
        return f"{self.variant.text} [{self.setting}{', twin' * self._is_twin}]"

    @functools.cached_property
    def call_count(self) -> int:
        """How many different calls its `calls(...)` choices describe."""
        nodes = (node for statement in self.variant.statements for node in ast.walk(statement))
        return max((len(x.args) for x in nodes if is_call(x, "calls")), default=1)  # type: ignore[attr-defined]

    def is_weight(self, index: int) -> bool:
        """A module cannot be cast to an integer dtype, so there the weights are inputs."""
        operand = self.operands[index]
        is_stored = isinstance(operand, Operand) and operand.role != "input"
        return is_stored and self.setting.dtype.is_floating_point

    def arguments(self, call: int, values: str) -> list[Random | Any]:
        """What to pass for each operand that is not a weight, on one of the calls."""
        found = self._evaluate(call) if self.call_count > 1 else self.operands
        return [
            operand.spec(self.setting.dtype, values, self._view_layout(index))
            if isinstance(operand, Operand)
            else operand
            for index, operand in enumerate(found)
            if not self.is_weight(index)
        ]

    @functools.cached_property
    def statements(self) -> list[ast.stmt]:
        """With each operand replaced by its name, and by its view if the setting has a layout."""
        statements = list(self.variant.statements)
        marks = {}
        for index, node in enumerate(self._nodes):
            layout = self._view_layout(index)
            view = operands.laid_out(self.operands[index].shape, layout)[1] if layout else ""
            marks[node] = ast.parse(self.names[index] + view, mode="eval").body
        return replaced(statements, marks)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        lines = list(map(ast.unparse, self.statements))
        named = zip(self.names, self.operands, strict=True)
        tensors = [name for name, operand in named if isinstance(operand, Operand)]
        # The same function may run on the CPU, for the references, and on the backend's device.
        if tensors and any("device" in line for line in lines):
            lines.insert(0, f"device = {tensors[0]}.device")
        body = textwrap.indent("\n".join(lines), "    ")
        scope = {**CONSTANTS, **MODULES, "n": self.setting.size, "device": self._device}
        exec(f"def program({', '.join(self.names)}):\n{body}", scope)
        return scope["program"]  # type: ignore[return-value]

    def _view_layout(self, index: int) -> str | None:
        operand = self.operands[index]
        if self.setting.layout is None or not isinstance(operand, Operand):
            return None
        if operand.role != "input" or operand.layout or operand.distinct:
            return None
        return VIEW_LAYOUTS[(VIEW_LAYOUTS.index(self.setting.layout) + index) % len(VIEW_LAYOUTS)]

    def _evaluate(self, call: int) -> list[Any]:
        """Each operand's description or, for a Python scalar, its value."""
        scope = {**CONSTANTS, **operands.MAKERS, "n": self.setting.size}
        scope["calls"] = lambda *values: values[call % len(values)]
        # An operand's shape may use a number that an earlier line has named.
        for statement in self.variant.statements:
            if isinstance(statement, ast.Assign) and not any(
                is_call(node, *OPERANDS) for node in ast.walk(statement)
            ):
                with contextlib.suppress(NameError):  # it is computed from tensors
                    exec(ast.unparse(statement), scope)
        return [eval(ast.unparse(node), scope) for node in self._nodes]


def _operands_in(node: ast.AST) -> Sequence[ast.AST]:
    if is_call(node, *OPERANDS, "calls"):
        return [node]
    return [found for child in ast.iter_child_nodes(node) for found in _operands_in(child)]
