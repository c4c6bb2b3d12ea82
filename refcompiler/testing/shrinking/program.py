"""A model as lines of Python, and the ways to make one smaller."""

import ast
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from refcompiler.torch_compat import pytree

Values = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Step:
    """One line of a program: `name = expression`."""

    name: str
    expression: str

    @functools.cached_property
    def reads(self) -> set[str]:
        nodes = ast.walk(ast.parse(self.expression))
        return {node.id for node in nodes if isinstance(node, ast.Name)}


@dataclasses.dataclass(frozen=True)
class Program:
    steps: Sequence[Step]
    outputs: Sequence[str]
    calls: Sequence[Values]  # the arguments of each call, by name
    weights: Values = dataclasses.field(default_factory=dict)
    # The statement that defines each global name which the steps read.
    imports: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def evaluate(self) -> list[dict[str, Any]]:
        """Run in eager. Returns each call's values by name, copied before any later mutation."""
        scope: dict[str, Any] = {"torch": torch}
        exec("\n".join(self.imports.values()), scope)
        scope.update(pytree.tree_map(copy, dict(self.weights)))
        records = []
        with torch.no_grad():
            for call in self.calls:
                scope.update(pytree.tree_map(copy, dict(call)))
                records.append({**self.weights, **call})
                for step in self.steps:
                    scope[step.name] = eval(step.expression, scope)
                    records[-1][step.name] = pytree.tree_map(copy, scope[step.name])
        return records

    def keeping(self, steps: Collection[Step], values: Sequence[Values]) -> "Program":
        """The program with only these steps. `values` comes from `evaluate`.

        The results of dropped steps become inputs, and results that nothing reads become outputs.
        """
        kept = [step for step in self.steps if step in steps]
        made, read = {step.name for step in kept}, {name for step in kept for name in step.reads}
        given = [name for name in values[0] if name in read and name not in made]
        outputs = [
            step.name
            for step in kept
            if (step.name in self.outputs or step.name not in read)
            and all(
                isinstance(x, torch.Tensor | int) for x in pytree.tree_leaves(values[0][step.name])
            )
        ]
        return Program(
            kept,
            outputs,
            [{name: call[name] for name in given if name not in self.weights} for call in values],
            {name: self.weights[name] for name in given if name in self.weights},
            {name: statement for name, statement in self.imports.items() if name in read},
        )

    def with_fewer_calls(self) -> Iterator["Program"]:
        first, *later = self.calls
        choices = [[call] for call in self.calls] + [[first, call] for call in later]
        for calls in choices:
            if len(calls) < len(self.calls):
                yield dataclasses.replace(self, calls=calls)

    def with_one_output(self) -> Iterator["Program"]:
        for output in self.outputs if len(self.outputs) > 1 else ():
            yield dataclasses.replace(self, outputs=[output])

    def with_smaller_tensors(self) -> Iterator["Program"]:
        """Halve all the dimensions of one size together, so that shapes that matched still do."""
        tensors = filter(torch.is_tensor, pytree.tree_leaves([self.calls, self.weights]))
        for size in sorted({n for tensor in tensors for n in tensor.shape if n > 1}, reverse=True):
            for part in (slice(size // 2), slice(size // 2, None)):

                def cut(x: torch.Tensor, size: int = size, part: slice = part) -> torch.Tensor:
                    return x[tuple(part if n == size else slice(None) for n in x.shape)].clone()

                calls, weights = pytree.tree_map_only(torch.Tensor, cut, (self.calls, self.weights))
                yield dataclasses.replace(self, calls=calls, weights=weights)


def copy(value: Any) -> Any:
    """Copy a tensor with its strides and offset, which `clone` does not always keep."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage().clone()
    return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
