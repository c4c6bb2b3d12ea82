"""What a compiled graph may be called with, and the errors for anything else."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from refcompiler.errors import InputError, warn
from refcompiler.ir import records, symbols
from refcompiler.torch_compat import pytree

LEAF = pytree.tree_structure(0)


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """One flattened argument: a tensor, a variable integer, or a value fixed by tracing."""

    name: str
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    sizes: tuple[sympy.Basic, ...] = ()  # a tensor's shape, or a variable integer's one value
    fixed: Any = None
    strides: tuple[sympy.Basic, ...] = ()  # empty, unless the result depends on them

    @classmethod
    def like(cls, name: str, example: Any) -> "InputSpec":
        if isinstance(example, torch.Tensor):
            sizes = tuple(map(symbols.expression, example.shape))
            return cls(name, example.dtype, example.device, sizes)
        if isinstance(example, torch.SymInt):
            return cls(name, sizes=(symbols.expression(example),))
        return cls(name, fixed=example)

    def measure(self, given: Any) -> Sequence[int]:
        """Check one argument on its own (type, dtype, device, rank), and return its sizes."""
        if self.dtype is not None:
            if not isinstance(given, torch.Tensor):
                raise self.error(f"must be a tensor, not {type(given).__name__}")
            for what, got, wanted in (
                ("dtype", given.dtype, self.dtype),
                ("device", given.device, self.device),
                ("layout", given.layout, torch.strided),
                ("rank", given.dim(), len(self.sizes)),
            ):
                if got != wanted:
                    raise self.error(f"has {what} {got}, but was compiled for {wanted}")
            return given.shape
        if self.sizes:
            if type(given) is not int:
                raise self.error(f"must be an int, not {type(given).__name__}")
            return [given]
        if type(given) is not type(self.fixed) or repr(given) != repr(self.fixed):
            shown = "a tensor" if isinstance(given, torch.Tensor) else repr(given)
            raise self.error(f"is {shown}, but was fixed at {self.fixed!r} by tracing")
        return []

    def place(self, dim: int) -> str:
        name = f"input {self.name!r}"
        return name if self.dtype is None else f"dimension {dim} of {name}"

    def error(self, problem: str) -> InputError:
        return InputError(f"input {self.name!r} {problem}")


@dataclasses.dataclass(frozen=True)
class Signature:
    """The flat inputs that a graph accepts: their specs, size ranges and shape guards."""

    specs: tuple[InputSpec, ...]
    ranges: symbols.Ranges
    guards: tuple[sympy.Basic, ...]  # conditions on the sizes that tracing relied on
    profiles: tuple[symbols.Ranges, ...] = ()  # the parts of `ranges` that the user has named

    @property
    def engine_profiles(self) -> symbols.Profiles:
        """TensorRT treats a profile of one shape as fixed, so each opt shape gets its own."""
        points = [{s: symbols.Range(*[r.opt] * 3) for s, r in x.items()} for x in self.profiles]
        return [*points, *self.profiles, self.ranges]

    def accepts(self, inputs: Sequence[Any]) -> bool:
        """Whether the graph is valid for inputs of these sizes, whatever their strides."""
        try:
            self.sizes_in(inputs)
        except InputError:
            return False
        return True

    def check(self, inputs: Sequence[Any]) -> None:
        """Raise `InputError` unless the graph is valid for these flat inputs."""
        values = self.sizes_in(inputs)
        for spec, given in zip(self.specs, inputs, strict=True):
            for dim, wanted in enumerate(spec.strides):
                if given.shape[dim] > 1 and symbols.evaluate(wanted, values) != given.stride(dim):
                    raise spec.error(
                        f"has strides {given.stride()}, but was compiled for {spec.strides}. They "
                        "decide whether a `reshape` or `contiguous` copies, and so what a write "
                        "changes. Pass the example's layout, or use ir='torch_compile'"
                    )

    def sizes_in(self, inputs: Sequence[Any]) -> dict[sympy.Symbol, int]:
        """Each symbol's value for these flat inputs. Raises `InputError` if they do not fit."""
        sizes = [
            (spec, dim, wanted, got)
            for spec, given in zip(self.specs, inputs, strict=True)
            for dim, (wanted, got) in enumerate(zip(spec.sizes, spec.measure(given), strict=True))
        ]
        values: dict[sympy.Symbol, int] = {}
        places: dict[sympy.Symbol, str] = {}
        for spec, dim, wanted, got in sizes:
            if (form := symbols.linear_form(wanted)) and form[0] not in values:
                low, _, high = (shape[0] for shape in symbols.profile([wanted], self.ranges))
                if not low <= got <= high:
                    raise InputError(
                        f"{spec.place(dim)} is {got}, outside the compiled range {low} to {high}"
                    )
                symbol, factor, offset = form
                values[symbol], places[symbol] = (got - offset) // factor, spec.place(dim)
        for spec, dim, wanted, got in sizes:
            if symbols.evaluate(wanted, values) != got:
                legend = _legend(wanted, values, places)
                raise InputError(f"{spec.place(dim)} is {got}, but must be {wanted}{legend}")
        for guard in self.guards:
            if not holds(guard, values):
                raise InputError(f"the traced model needs {guard}{_legend(guard, values, places)}")
        return values


def holds(guard: sympy.Basic, values: Mapping[sympy.Symbol, int]) -> bool:
    try:
        return bool(symbols.evaluate(guard, values))
    except ZeroDivisionError:
        return False


def _legend(
    size: sympy.Basic, values: Mapping[sympy.Symbol, int], places: Mapping[sympy.Symbol, str]
) -> str:
    known = sorted(size.free_symbols, key=str)
    parts = [f"{symbol} = {values[symbol]} from {places[symbol]}" for symbol in known]
    return f", where {' and '.join(parts)}" if parts else ""


class CallStructure:
    """Flattens a call's positional, keyword and nested arguments into the graph's inputs."""

    def __init__(
        self,
        spec: pytree.TreeSpec,
        positional_names: Sequence[str],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` are those of the model's `forward`. A call may spell one out, or omit it."""
        self.spec, self.positional_names = spec, list(positional_names)
        self.defaults = dict(defaults or {})
        args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
        self._positional = len(args)
        self._names = [*positional_names[: len(args)], *kwargs]
        self._specs = [pytree.tree_structure(nest) for nest in (*args, *kwargs.values())]
        self._flat = all(spec.is_leaf() for spec in self._specs)
        self.leaf_names = [
            name + pytree.keystr(path)
            for name, nest in zip(self._names, (*args, *kwargs.values()), strict=True)
            for path, _ in pytree.tree_flatten_with_path(nest)[0]
        ]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if kwargs or len(args) != self._positional or len(args) != len(self._names):
            args = self._in_order(args, kwargs)
        if self._flat:
            return args
        leaves = []
        for name, spec, nest in zip(self._names, self._specs, args, strict=True):
            try:
                leaves += _leaves(spec, nest)
            except (ValueError, AttributeError) as error:
                raise InputError(f"input {name!r} is not nested as traced: {error}") from None
        return leaves

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        rest = self._names[len(args) :]
        given = {name: self.defaults[name] for name in rest if name in self.defaults} | dict(kwargs)
        for name in (given.keys() - set(self._names)) & self.defaults.keys():
            InputSpec(name, fixed=self.defaults[name]).measure(given.pop(name))
        if len(args) > self._positional or given.keys() != set(rest):
            keywords = [f"{name}=" for name in self._names[self._positional :]]
            wanted = ", ".join([*self._names[: self._positional], *keywords])
            raise InputError(
                f"expected {len(self._names)} inputs ({wanted}), but got {len(args)} positional"
                + (f" and the keywords {', '.join(kwargs)}" if kwargs else "")
            )
        return [*args, *(given[name] for name in rest)]


def _leaves(spec: pytree.TreeSpec, nest: Any) -> list[Any]:
    if spec.is_leaf():
        return [nest]
    if hasattr(spec.context, records.STANDS_FOR):
        is_stand_in = hasattr(nest, records.STANDS_FOR)
        names = spec.context._fields if is_stand_in else records.fields_of(spec.context)
        parts = [getattr(nest, name) for name in names]
    else:
        is_dict = spec.type is dict and isinstance(nest, dict)
        if is_dict and list(nest) != spec.context and nest.keys() == set(spec.context):
            warn(f"a dict argument is read in the order that was traced: {spec.context}")
        # A list may stand for a tuple and the reverse, as in most Python code.
        nest = spec.type(nest) if {spec.type, type(nest)} == {list, tuple} else nest
        parts = pytree.TreeSpec(spec.type, spec.context, [LEAF] * spec.num_children).flatten_up_to(
            nest
        )
    return [leaf for pair in zip(spec.children(), parts, strict=True) for leaf in _leaves(*pair)]
