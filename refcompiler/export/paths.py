"""Records which way a model went on its input sizes, in one trace that may fail."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refcompiler import torch_compat
from refcompiler.ir import graphs, records, symbols
from refcompiler.ir.signature import holds
from refcompiler.options.inputs import Input
from refcompiler.torch_compat import pytree

Point = tuple[int, ...]  # every size of every `Input`, in order

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DECIDE = torch.SymBool.__bool__
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


class Path:
    """The conditions on sizes that a trace relied on.

    PyTorch assumes that a dynamic size is at least 2, so it answers `if size == 1` without
    recording a guard. `branches` has those conditions too.

    With `pretend`, the model's own comparisons come out as they would at those sizes.

    Unless `tells_pytorch`, a branch adds no guard of PyTorch's if that would simplify nothing. The
    graph is then valid wherever the model records the same ops, by whichever branches.
    """

    def __init__(self, pretend: Point | None = None, tells_pytorch: bool = False) -> None:
        self._pretend, self._tells_pytorch = pretend, tells_pytorch
        self._shape_env: ShapeEnv | None = None
        self._branches: list[sympy.Basic] = []
        self.sizes: list[sympy.Basic] = []  # a symbol or a number for each size of a `Point`
        self.hints: Point = ()  # the sizes that were traced
        self.may_test_zero = False  # SymPy settles `size > 0` before we can see the size

    @property
    def guards(self) -> list[sympy.Basic]:
        recorded = [guard.expr for guard in self._shape_env.guards] if self._shape_env else []
        return [x for x in recorded + self._branches if x.free_symbols <= set(self.sizes)]

    @property
    def branches(self) -> list[sympy.Basic]:
        """What the model's Python tested, in the symbols that the finished graph uses."""
        found = [x for x in dict.fromkeys(self._branches) if x.free_symbols <= set(self.sizes)]
        return [self._shape_env.replace(x) for x in found] if self._shape_env else []

    @property
    def compared(self) -> set[sympy.Basic]:
        """The symbols that the model's Python found equal to one another."""
        equal = [x.free_symbols for x in self._branches if isinstance(x, sympy.Eq)]
        return set().union(*(found for found in equal if len(found) > 1))

    @contextlib.contextmanager
    def recorded(self, model: nn.Module, leaves: Sequence[Any]) -> Iterator[None]:
        """Watch one call of the model. `leaves` are the flat examples that it stands for."""

        def begin(_: nn.Module, args: Any, kwargs: Any) -> None:
            given = pytree.tree_leaves(records.as_tuples((args, kwargs)))
            sizes: list[Any] = [size for x in graphs.tensors_in(given) for size in x.shape]
            found = next((n.node.shape_env for n in sizes if isinstance(n, torch.SymInt)), None)
            if found not in (None, self._shape_env):  # a new trace, not a model that calls itself
                self._shape_env, self._branches = found, []
                pairs = zip(leaves, given, strict=True)
                self._begin([(leaf, x) for leaf, x in pairs if isinstance(leaf, Input)])

        def decide(condition: torch.SymBool) -> bool:
            if not _is_models(sys._getframe(1)) or symbols.depends_on_data(condition):
                return _DECIDE(condition)
            test = symbols.expression(condition)
            answer = None if self._tells_pytorch else self._answer(test, self.hints)
            if answer is None or _simplifies_sizes(test if answer else sympy.Not(test)):
                answer = _DECIDE(condition)
            return self._record(test, answer)

        with contextlib.ExitStack() as stack:
            stack.enter_context(
                model.register_forward_pre_hook(begin, prepend=True, with_kwargs=True)
            )
            stack.enter_context(mock.patch.object(torch.SymBool, "__bool__", decide))
            kinds = (torch.SymInt, torch.SymFloat) if self._pretend else ()
            for kind, name in itertools.product(kinds, _COMPARISONS):
                stack.enter_context(
                    mock.patch.object(kind, name, self._pretending(getattr(kind, name)))
                )
            yield

    def _begin(self, inputs: Sequence[tuple[Input, torch.Tensor]]) -> None:
        sizes: list[Any] = [size for _, x in inputs for size in x.shape]
        self.sizes = list(map(symbols.expression, sizes))
        self.hints = tuple(map(symbols.hint, sizes))
        shared: dict[str, Any] = {}
        for leaf, x in inputs:
            for dim, name in leaf.shared_dims.items():
                torch_compat.assume(shared.setdefault(name, x.shape[dim]) == x.shape[dim])

    def _pretending(self, compare: Callable[..., Any]) -> Callable[..., Any]:
        def pretended(size: Any, other: Any) -> Any:
            result = compare(size, other)
            if self._pretend and isinstance(result, torch.SymBool) and _is_models(sys._getframe(1)):
                test = symbols.expression(result)
                if (answer := self._answer(test, self._pretend)) != self._answer(test, self.hints):
                    return self._record(test, bool(answer))
            return result

        return pretended

    def _answer(self, test: sympy.Basic, point: Point) -> bool | None:
        """None if it depends on more than the sizes of `Input`s."""
        values = dict(zip(self.sizes, point, strict=True))
        return holds(test, values) if test.free_symbols <= values.keys() else None

    def _record(self, test: sympy.Basic, answer: bool) -> bool:
        self.may_test_zero |= not test.free_symbols
        self._branches.append(test if answer else sympy.Not(test))
        return answer


def _is_models(caller: FrameType) -> bool:
    """Whether the model asks, and not PyTorch."""
    while torch_compat.only_relays(caller) and caller.f_back:
        caller = caller.f_back
    is_guard = "__name__" not in caller.f_globals  # Dynamo checks its guards with `eval`
    return not is_guard and not caller.f_code.co_filename.startswith(_TORCH)


def _simplifies_sizes(condition: sympy.Basic) -> bool:
    """Whether PyTorch can use a condition: it is an equality, or a bound on one size."""
    is_bound = len(condition.free_symbols) < 2 and not isinstance(condition, sympy.Ne)
    return is_bound or isinstance(condition, sympy.Eq)
