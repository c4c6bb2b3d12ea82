"""A rule is any callable that takes `NodeFacts` and returns why to keep the node in float32.

A false result leaves the node to the other rules.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from refcompiler.options.settings import Settings
from refcompiler.torch_compat import OpOverload


@dataclasses.dataclass(frozen=True)
class NodeFacts:
    """What a rule may know about one node of the exported graph."""

    name: str  # such as "conv2d_1"
    op: OpOverload  # an in-place op appears in functional form, `relu` for `relu_`
    written_op: OpOverload  # the op as the model has it
    modules: tuple[str, ...]  # the path of each submodule around it, outermost first
    source: str  # "file:line"
    peak: float  # the largest finite magnitude seen among its inputs, weights and outputs
    depth: int  # how many terms each output element sums; 1 if the op sums nothing


Rule = Callable[[NodeFacts], str | bool | None]


class NameRule:
    """Keeps nodes whose name, or the path of a module around them, contains a regex.

    `NameRule("relu")` finds `block.relu` and `F.relu`; `NameRule("^conv1$")` finds only `conv1`.
    """

    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        [self.pattern] = Settings.parse("autocast_excluded_nodes", [pattern])

    def __call__(self, node: NodeFacts) -> str | None:
        found = any(map(self.pattern.search, (*node.modules, node.name)))
        return f"name matches {self.pattern.pattern!r}" if found else None


class OpRule:
    """Keeps every use of an op.

    `OpRule("torch.ops.aten.softmax.int")` keeps one overload; `OpRule(torch.ops.aten.sum)`, all.
    """

    def __init__(self, op: Any) -> None:
        self.overloads = Settings.parse("torch_executed_ops", [op])

    def __call__(self, node: NodeFacts) -> str | None:
        return None if self.overloads.isdisjoint({node.op, node.written_op}) else "op is excluded"


@dataclasses.dataclass(frozen=True)
class RangeRule:
    """Keeps nodes whose own inputs, weights or outputs exceeded a magnitude.

    With `RangeRule(512)`, `x.pow(2)` is kept once calibration has seen an `x` of 23.
    """

    threshold: float

    def __call__(self, node: NodeFacts) -> str | None:
        return (
            f"range {node.peak:.4g} exceeds {self.threshold:g}"
            if node.peak > self.threshold
            else None
        )


@dataclasses.dataclass(frozen=True)
class DepthRule:
    """Keeps nodes that sum more terms than a limit for each output element.

    `DepthRule(1024)` keeps `nn.Linear(4096, 10)`, and not `nn.Linear(10, 4096)`.
    """

    limit: int

    def __call__(self, node: NodeFacts) -> str | None:
        return f"depth {node.depth} exceeds {self.limit}" if node.depth > self.limit else None
