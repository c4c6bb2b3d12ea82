"""The shapes that a caller's `Input`s declare, and which of them a trace is valid for."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from refcompiler.export.paths import Point
from refcompiler.ir.signature import InputSpec, Signature
from refcompiler.ir.symbols import Range, linear_form
from refcompiler.options.inputs import Input
from refcompiler.torch_compat import PythonPrinter

Region = Callable[[Point], bool]

_SAMPLES = 10_000  # more shapes than this are sampled
_STEPS = 1024  # at most this many sizes are tried along one dimension
_MOST_LISTED = 6


def region(sizes: Sequence[sympy.Basic], conditions: Iterable[sympy.Basic]) -> Region:
    """The points that fit these symbolic sizes and meet the conditions."""
    forms = {form[0].name: (i, *form[1:]) for i, form in enumerate(map(linear_form, sizes)) if form}
    printer = PythonPrinter()
    tests = [f"point[{index}] == {printer.doprint(size)}" for index, size in enumerate(sizes)]
    tests += [f"({printer.doprint(condition)})" for condition in conditions]
    # Run as Python, as Dynamo's guards are: SymPy would take minutes over thousands of points.
    code = compile(" and ".join(tests), "<guards>", "eval")

    def contains(point: Point) -> bool:
        values = {
            name: (point[i] - offset) // factor for name, (i, factor, offset) in forms.items()
        }
        try:
            return bool(eval(code, {"math": math, "torch": torch, "point": point, **values}))
        except ZeroDivisionError:
            return False

    return contains


def sizes_of(specs: Sequence[InputSpec], leaves: Sequence[Any]) -> list[sympy.Basic]:
    """The specs' expression for each size of a `Point`."""
    pairs = zip(specs, leaves, strict=True)
    return [size for spec, leaf in pairs if isinstance(leaf, Input) for size in spec.sizes]


def accepted_by(signature: Signature, leaves: Sequence[Any]) -> Region:
    bounds = [
        relation(symbol, bound, evaluate=False)
        for symbol, (low, _, high) in signature.ranges.items()
        for relation, bound in ((sympy.Ge, low), (sympy.Le, high))
    ]
    sizes = sizes_of(signature.specs, leaves)
    known = set().union(*(size.free_symbols for size in sizes))
    return region(sizes, [x for x in (*bounds, *signature.guards) if x.free_symbols <= known])


class Space:
    """The declared shapes, or a sample of them, less those that break a tie between sizes."""

    def __init__(
        self, signature: Signature, leaves: Sequence[Any], untied: Collection[int] = ()
    ) -> None:
        """Sizes that share a symbol in `signature` are tied, but for the positions in `untied`.

        The points are in the order in which they deserve a variant.
        """
        pairs = zip(signature.specs, leaves, strict=True)
        inputs = [(spec, x) for spec, x in pairs if isinstance(x, Input)]
        self.places = [spec.place(dim) for spec, _ in inputs for dim in range(len(spec.sizes))]
        self.declared = [
            Range(*bounds)
            for _, x in inputs
            for bounds in zip(x.min_shape, x.opt_shape, x.max_shape, strict=True)
        ]
        # Each size is `factor * variable + offset`, and each variable has a range.
        self._forms: list[tuple[Any, int, int]] = []
        self._variables: dict[Any, range] = {}
        self.assumptions: list[str] = []
        twins = _twins([x for _, x in inputs])
        for index, size in enumerate(sizes := sizes_of(signature.specs, leaves)):
            form = (index not in untied and linear_form(size)) or (index, 1, 0)
            if (twin := twins[index]) != index:
                form = self._forms[twin]
            if form in self._forms:
                other = self._forms.index(form)
                pair = f"{self.places[index]} equals {self.places[other]}"
                verb = "Compiled" if size == sizes[other] else "Checked"
                self.assumptions.append(f"{verb} only for shapes where {pair}")
            (variable, factor, offset), (low, _, high) = form, self.declared[index]
            first, last = -((offset - low) // factor), (high - offset) // factor
            before = self._variables.get(variable, range(first, last + 1))
            self._variables[variable] = range(max(before.start, first), min(before.stop, last + 1))
            self._forms.append(form)
        points = list(dict.fromkeys(map(self._point, self._values())))
        self.points = sorted(points, key=self._rank)

    def _rank(self, point: Point) -> tuple[int, bool, int]:
        """First the corners and then round sizes, which callers use most.

        A size of 1 comes last: a trace of a larger one often holds for it, and never the reverse.
        """
        varying = [(n, r) for n, r in zip(point, self.declared, strict=True) if r.min < r.max]
        is_corner = any(all(n == max(r[end], 2) for n, r in varying) for end in (0, 2))
        roundness = sum((n & -n).bit_length() for n, _ in varying)
        return sum(n < 2 for n, _ in varying), not is_corner, -roundness

    def _point(self, values: Iterable[int]) -> Point:
        named = dict(zip(self._variables, values, strict=True))
        return tuple(factor * named[variable] + offset for variable, factor, offset in self._forms)

    def _values(self) -> Iterator[Sequence[int]]:
        """Every combination of the variables' values, or else the corners and a sample."""
        ranges, draw = list(self._variables.values()), random.Random(0)
        low, high = [each[0] for each in ranges], [each[-1] for each in ranges]
        yield from (high, [min(max(each[0], 2), each[-1]) for each in ranges], low)
        if math.prod(map(len, ranges)) <= _SAMPLES:
            yield from itertools.product(*ranges)
            return
        yield from ([draw.choice(each) for each in ranges] for _ in range(_SAMPLES // 2))
        # A model often has a branch for one size, or for one square image, which chance would miss.
        for index, each in enumerate(ranges):
            alike = [i for i, other in enumerate(ranges) if other == each]
            steps = {*each[:_STEPS], *each[:: len(each) // _STEPS + 1]}
            for moving, anchor, size in itertools.product(([index], alike), (high, low), steps):
                yield [size if i in moving else anchor[i] for i in range(len(ranges))]

    def describe(self, points: Collection[Point]) -> str:
        """Some of the points in words, such as "dimension 1 of input 'x' is 6 to 10"."""
        first = {self._forms[i][0]: i for i in reversed(range(len(self._forms)))}
        varying = sorted(i for variable, i in first.items() if len(self._variables[variable]) > 1)
        taken = {i: {point[i] for point in points} for i in varying}
        if sum(all(p[i] in taken[i] for i in varying) for p in self.points) > len(points):
            example = min(points, key=self._distance)
            sizes = " and ".join(f"{self.places[i]} is {example[i]}" for i in varying)
            share = max(1, round(100 * len(points) / len(self.points)))
            return f"about {share}% of the declared shapes, such as where {sizes}"
        every = {i: sorted({point[i] for point in self.points}) for i in varying}
        parts = [
            f"{self.places[i]} is {_runs(every[i], taken[i])}"
            for i in varying
            if len(taken[i]) < len(every[i])
        ]
        return f"the shapes where {' and '.join(parts)}" if parts else "every declared shape"

    def _distance(self, point: Point) -> int:
        return sum(abs(size - asked.opt) for size, asked in zip(point, self.declared, strict=True))


def _twins(inputs: Sequence[Input]) -> list[int]:
    """For each size of a point, the first one that it is taken to equal.

    A mask and its tokens are declared with one range, and callers give them one length. Many models
    would pad a shorter mask, and a variant for that would double their memory for nothing.
    """
    sizes = [
        ((dim, *bounds), x.dtype.is_floating_point)
        for x in inputs
        for dim, bounds in enumerate(zip(x.min_shape, x.opt_shape, x.max_shape, strict=True))
    ]
    keys = [key for key, _ in sizes]
    tied = {key for key, is_float in sizes if not is_float and key[1] < key[3]}
    return [keys.index(key) if key in tied else index for index, key in enumerate(keys)]


def _runs(every: Sequence[int], taken: Collection[int]) -> str:
    """Sizes as text, with neighbours joined: "1, 6 to 10 or 13 to 30"."""
    runs = [list(run) for is_in, run in itertools.groupby(every, taken.__contains__) if is_in]
    words = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(words) > _MOST_LISTED:
        return f"{', '.join(words[: _MOST_LISTED - 1])} and so on up to {runs[-1][-1]}"
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
