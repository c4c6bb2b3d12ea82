"""Traces a model as often as it takes to cover the shapes that its `Input`s declare.

One trace is valid only where the model's branches, and PyTorch's own, go as they did for the
example. So a declared shape that no trace accepts becomes the next example. If the model rejects
it, the guards of that failed trace show which other shapes it rejects for the same reason.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from refcompiler import torch_compat
from refcompiler.errors import ExportError, OptionError, RefCompilerError, warn
from refcompiler.export import coverage, exported, profiles, ranges, tracing
from refcompiler.export.paths import Path, Point
from refcompiler.ir.program import Program
from refcompiler.ir.signature import Signature
from refcompiler.lowering import aliasing
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.inputs import Input
from refcompiler.torch_compat import pytree

_SPARE_ATTEMPTS = 16  # traces that give no variant: they fail, or only widen an earlier one


@dataclasses.dataclass
class Variants:
    """A model's programs, each for some of the declared shapes. The first is for the opt shapes."""

    programs: list[Program]
    leaves: Sequence[Any] = ()
    space: coverage.Space | None = None  # None if no size has a range
    rejected: frozenset[Point] = frozenset()  # by the model itself
    why_not: str = "the exported program excludes them"  # of the shapes that are left
    traced: ExportedProgram | None = None  # the first program as exported, if a search traced it

    def report(self, built: Sequence[Signature]) -> tuple[list[str], str]:
        """Which shapes each of these takes, in words; and which are left over, if any are."""
        if self.space is None:
            return [], ""
        notes, left = list(self.space.assumptions), self.space.points
        for number, signature in enumerate(built, start=1):
            accepts = coverage.accepted_by(signature, self.leaves)
            taken, left = _split(left, accepts)
            if len(built) > 1 and taken:
                notes.append(f"Variant {number} takes {self.space.describe(taken)}")
        rejected, left = _split(left, self.rejected.__contains__)
        if rejected:
            notes.append(f"The model itself rejects {self.space.describe(rejected)}")
        return notes, f"{self.space.describe(left)}: {self.why_not}" if left else ""

    def warn_unless_whole(self, what: str) -> None:
        """For a caller that can use only the first program."""
        if self.traced:
            self.why_not = "the model takes another path there. refcompiler.compile covers them"
        if left := self.report([self.programs[0].signature])[1]:
            warn(f"{what} is not valid for {left}")


def capture(
    model: Any, examples: tracing.Examples | None, device: torch.device | None, most: int
) -> Variants:
    leaves = pytree.tree_leaves(examples)
    if examples is None or not any(map(tracing.has_range, leaves)):
        return Variants([profiles.attach(exported.capture(model, examples, device), [])])
    if exported.needs_tracing(model):
        return Search(model, examples, device, most).run()
    program = exported.capture(model, examples, device)
    assert program.call is not None
    leaves = list(program.call.flatten(*examples))
    return Variants(
        [profiles.attach(program, leaves)], leaves, coverage.Space(program.signature, leaves)
    )


def export_one(
    model: nn.Module, examples: tracing.Examples, device: torch.device | None
) -> ExportedProgram:
    """The trace for the opt shapes, with a warning if the declared shapes need others too."""
    if not any(map(tracing.has_range, pytree.tree_leaves(examples))):
        return tracing.export(model, examples, device)
    found = Search(model, examples, device, most=1).run()
    found.warn_unless_whole("the exported program")
    assert found.traced is not None
    return found.traced


def capture_for(
    old: Signature, model: Any, examples: tracing.Examples, device: torch.device
) -> Program:
    """One program, in which the model takes one path for all the shapes that `old` accepts."""
    leaves = pytree.tree_leaves(examples)
    if not exported.needs_tracing(model) or not any(map(tracing.has_range, leaves)):
        return exported.capture(model, examples, device)
    return Search(model, examples, device, most=2).one_for(coverage.accepted_by(old, leaves))


@dataclasses.dataclass
class Trace:
    exported: ExportedProgram
    program: Program  # its signature knows PyTorch's guards, but not `path.branches`
    path: Path
    traced_with: tracing.Examples
    is_oblivious: bool
    other_ways: list[Path] = dataclasses.field(default_factory=list)  # to the very same graph

    @property
    def signature(self) -> Signature:
        """The program's signature, less the sizes at which the model takes another branch."""
        signature = self.program.signature
        ways = [sympy.And(*path.branches) for path in (self.path, *self.other_ways)]
        guards = list(sympy.And.make_args(sympy.Or(*ways)))
        guards = [x for x in guards if x.free_symbols and x not in signature.guards]
        least = int(self.path.may_test_zero)
        bounds = {s: ranges.clamp(r, least, r.max) for s, r in signature.ranges.items()}
        return Signature(signature.specs, bounds, (*signature.guards, *guards))


class Search:
    def __init__(
        self, model: nn.Module, examples: tracing.Examples, device: torch.device | None, most: int
    ) -> None:
        self._most = most
        # A lone program may be handed out as exported, with no guards but PyTorch's.
        self._path = functools.partial(Path, tells_pytorch=most == 1)
        self._leaves, self._nesting = pytree.tree_flatten(examples)
        self._device = device or tracing.choose_device(tracing.weights_of(model), self._leaves)
        self._model = tracing.prepared(model, self._leaves, self._device)
        self._is_oblivious = False
        self.traces = [first := self._trace(examples, self._path())]
        compared = first.path.compared
        self._space = coverage.Space(
            first.program.signature,
            self._leaves,
            untied=[index for index, size in enumerate(first.path.sizes) if size in compared],
        )

    def run(self) -> Variants:
        """Trace until each declared shape is covered or rejected, or there are `most` programs."""
        self._drop_needless_guards()
        most = self._most
        left = _split(self._space.points, self._accepted_by(self.traces[0]))[1]
        rejected: list[Point] = []
        why_not = f"the model takes more paths through them than max_variants={most} allows"
        for _ in range(most + _SPARE_ATTEMPTS):
            if not left:
                break
            point, path = left[0], self._path()
            try:
                with _quietly():
                    trace = self._widened_to(point) or self._trace(self._at(point), path)
            except RefCompilerError as error:
                alike, left = _split(left[1:], _same_way(path))
                if self._is_rejected(point):
                    rejected += [point, *alike]
                else:
                    why_not = str(error).splitlines()[0]
                continue
            if not any(trace is known for known in self.traces):
                if len(self.traces) == most:
                    break
                self.traces.append(trace)
            left = _split(left[1:], self._accepted_by(trace))[1]
        self._check_is_dynamic(is_complete=not left)
        programs = list(map(self._finished, self.traces))
        first = self.traces[0].exported
        return Variants(programs, self._leaves, self._space, frozenset(rejected), why_not, first)

    def one_for(self, wanted: coverage.Region) -> Program:
        """The first trace, unless a branch of the model's changes its ops at a wanted point."""
        [trace] = self.traces
        but_for_branches = coverage.accepted_by(trace.program.signature, self._leaves)
        left = [point for point in self._space.points if wanted(point) and but_for_branches(point)]
        while left := _split(left, self._accepted_by(trace))[1]:
            with _quietly():
                if self._widened_to(left[0]) is None:
                    raise OptionError(
                        "refit must keep every shape that was compiled, but this module takes "
                        f"another path for {self._space.describe(left)}"
                    )
            left = left[1:]
        return trace.program

    def _drop_needless_guards(self) -> None:
        """Trace with `backed_size_oblivious` from now on, if that covers more shapes.

        Without it PyTorch guards on whether a result is contiguous, or a slice is cut short. It is
        not our default because it is experimental, and some models do not trace under it.
        """
        plain, points = self.traces[0], self._space.points
        program = plain.program
        if all(map(coverage.accepted_by(program.signature, self._leaves), points)):
            return
        if any(aliasing.deciding_views(program.graph, SubgraphTracer(program.fake_mode))):
            return  # whether a result is contiguous then decides what a write changes
        self._is_oblivious = True
        with contextlib.suppress(RefCompilerError), _quietly():
            both = plain, self._trace(plain.traced_with, self._path())
            self.traces = [max(both, key=lambda x: sum(map(self._accepted_by(x), points)))]
        self._is_oblivious = self.traces[0].is_oblivious

    def _trace(self, examples: tracing.Examples, path: Path) -> Trace:
        with torch_compat.size_oblivious() if self._is_oblivious else contextlib.nullcontext():
            found = tracing.export(self._model, examples, self._device, path)
        sizes = coverage.sizes_of(tracing.input_specs(found, self._leaves), self._leaves)
        bounds = [
            (int(size),) * 3 if size.is_Integer else asked
            for size, asked in zip(sizes, _ranges_in(examples), strict=True)
        ]
        program = exported.program_of(self._model, found, self._with(bounds), self._device)
        return Trace(found, program, path, examples, self._is_oblivious)

    def _widened_to(self, point: Point) -> Trace | None:
        """A trace that only a branch keeps from this point, if the branch changes no op.

        `is_causal = length > 1 and mask is None` is such a branch, when there is a mask.
        """
        for trace in reversed(self.traces):
            but_for_branches = coverage.accepted_by(trace.program.signature, self._leaves)
            if 0 not in point and but_for_branches(point):
                with contextlib.suppress(RefCompilerError):
                    other = self._trace(trace.traced_with, self._path(point))
                    is_same = _are_same(other.exported, trace.exported)
                    if is_same and self._accepted_by(other)(point):
                        trace.other_ways.append(other.path)
                        return trace
                break  # each try costs a trace
        return None

    def _is_rejected(self, point: Point) -> bool:
        """Whether the model fails at these sizes even when none of them is dynamic."""
        try:
            with _quietly():
                tracing.export(self._model, self._with([(n, n, n) for n in point]), self._device)
        except RefCompilerError as error:
            return not isinstance(error.__cause__, GuardOnDataDependentSymNode | None)
        return False

    def _check_is_dynamic(self, is_complete: bool) -> None:
        each = [coverage.sizes_of(x.program.signature.specs, self._leaves) for x in self.traces]
        space = self._space
        for place, asked, *sizes in zip(space.places, space.declared, *each, strict=True):
            is_fixed = asked.min < asked.max and all(size.is_Integer for size in sizes)
            if is_fixed and (len(set(sizes)) == 1 or not is_complete):
                raise ExportError(
                    f"the model makes {place} a constant, {sizes[0]}, but its Input gives the "
                    f"range {asked.min} to {asked.max}\ntorch.export could not capture "
                    f"{type(self._model).__name__} with that size dynamic. A weight's shape, a "
                    "Python loop or int() fixes a size; ir='torch_compile' takes any size."
                )

    def _finished(self, trace: Trace) -> Program:
        program = dataclasses.replace(trace.program, signature=trace.signature)
        opt = tuple(asked.opt for asked in self._space.declared)
        traced = trace.path.hints or [usual for _, usual, _ in _ranges_in(trace.traced_with)]
        point = opt if self._accepted_by(trace)(opt) else tuple(traced)
        program = profiles.attach(program, self._leaves)
        return exported.with_examples(program, pytree.tree_leaves(self._at(point)))

    def _accepted_by(self, trace: Trace) -> coverage.Region:
        return coverage.accepted_by(trace.signature, self._leaves)

    def _at(self, point: Point) -> tracing.Examples:
        """The examples with these opt sizes. PyTorch can trace 0 and 1 only as fixed sizes."""
        pairs = zip(point, _ranges_in(self._leaves), strict=True)
        return self._with([(n, n, n) if n < 2 else (low, n, high) for n, (low, _, high) in pairs])

    def _with(self, bounds: Sequence[Sequence[int]]) -> tracing.Examples:
        """The examples, with another min, opt and max for each size of a point."""
        remaining = iter(bounds)
        leaves = [copy.copy(x) if isinstance(x, Input) else x for x in self._leaves]
        for leaf in leaves:
            if isinstance(leaf, Input) and leaf.opt_shape:
                own = itertools.islice(remaining, len(leaf.opt_shape))
                leaf.min_shape, leaf.opt_shape, leaf.max_shape = zip(*own, strict=True)
        return self._nesting.unflatten(leaves)


def _ranges_in(examples: Any) -> list[tuple[int, int, int]]:
    leaves = pytree.tree_leaves(examples)
    shapes = [(x.min_shape, x.opt_shape, x.max_shape) for x in leaves if isinstance(x, Input)]
    return [bounds for three in shapes for bounds in zip(*three, strict=True)]


def _same_way(path: Path) -> coverage.Region:
    """The points at which a trace would go as this one went, up to where it failed."""
    if not path.sizes:  # none was dynamic
        return lambda _: False
    guards = path.guards
    tested = set().union(*(guard.free_symbols for guard in guards))
    return coverage.region(path.sizes, [*guards, *(symbol >= 2 for symbol in tested)])


def _split(points: Sequence[Point], region: coverage.Region) -> tuple[list[Point], list[Point]]:
    inside = list(map(region, points))
    return (
        list(itertools.compress(points, inside)),
        [point for point, is_in in zip(points, inside, strict=True) if not is_in],
    )


def _are_same(first: ExportedProgram, second: ExportedProgram) -> bool:
    def text(program: ExportedProgram) -> list[Any]:
        parts = [x for x in program.graph_module.modules() if isinstance(x, GraphModule)]
        return [program.call_spec, list(program.constants), *(part.code for part in parts)]

    pairs = zip(first.constants.values(), second.constants.values(), strict=False)
    return text(first) == text(second) and all(
        a is b or (torch.is_tensor(a) and a.dtype == b.dtype and torch.equal(a, b))
        for a, b in pairs
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs a traceback for an op that fails while tracing, which is expected here."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
