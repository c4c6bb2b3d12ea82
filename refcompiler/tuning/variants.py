"""Compiles each variant of a model, and joins them into one module."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from refcompiler import pipeline
from refcompiler.autocast.rules import NodeFacts
from refcompiler.calibration import batches
from refcompiler.errors import RefCompilerError, UnsupportedError, first_line, warn
from refcompiler.ir import graphs, symbols
from refcompiler.ir.program import WEIGHT_NAME, Program
from refcompiler.ir.signature import InputSpec, Signature
from refcompiler.options.settings import Settings
from refcompiler.runtime.module import CompiledModule
from refcompiler.tuning import search
from refcompiler.tuning.variant_search import Variants


def compile_all(
    found: Variants, settings: Settings, loader: Iterable[Any] | None
) -> CompiledModule:
    """The module for the first program, which holds the others. Those may fail, with a warning."""
    first, *others = found.programs
    if isinstance(loader, Iterator) and (others or settings.autocast_tolerance):
        loader = list(loader)  # it is read several times
    written = _written_weights(first, settings) if others else []
    data = _data(loader, first, found.programs) or batches.source(loader, first)
    module = search.compile_program(first, settings, data)
    built = []
    for program in others:
        try:
            if _written_weights(program, settings) != written or None in written:
                raise UnsupportedError("the model writes to other buffers at those sizes")
            own = _data(loader, program, found.programs)
            options = _as_cautious_as(module, settings) if data and not own else settings
            built.append(search.compile_program(program, options, own))
        except RefCompilerError as error:
            found.why_not = first_line(error)
    module.hold(built)
    vars(module).update(first.attributes)
    notes, left = found.report([each.convention.signature for each in module.variants()])
    if left:
        warn(f"the compiled module refuses {left}")
        notes.append(f"Not compiled for {left}")
    module.summary = dataclasses.replace(module.summary, notes=(*module.summary.notes, *notes))
    return module


def _written_weights(program: Program, settings: Settings) -> list[str | None]:
    """The name of each tensor of the module's state; None for one that stands for several."""
    names = {id(graphs.value(n)): n.meta.get(WEIGHT_NAME) for n in program.graph.nodes}
    own = dataclasses.replace(program, graph=graphs.duplicate(program.graph))
    graph = pipeline.Compilation(own, settings).run(through=pipeline.functionalize).graph
    state = graphs.placeholders(graph)[len(program.signature.specs) :]
    return [names.get(id(graphs.value(node))) for node in state]


def _data(
    loader: Iterable[Any] | None, program: Program, every: Sequence[Program]
) -> batches.Data | None:
    """The calibration batches that this variant accepts; None if there are none."""
    if loader is None or len(every) == 1:
        return None
    specs, ranges = _widest([each.signature for each in every])

    def read() -> Iterator[Sequence[Any]]:
        return filter(program.signature.accepts, batches.read(loader, specs, ranges))

    return read if next(read(), None) is not None else None


def _widest(signatures: Sequence[Signature]) -> tuple[list[InputSpec], symbols.Ranges]:
    """Specs and ranges that take every shape that one of the signatures takes."""
    specs, ranges = [], {}
    for alike in zip(*(each.specs for each in signatures), strict=True):
        shapes = [
            symbols.profile(x.sizes, s.ranges) for x, s in zip(alike, signatures, strict=True)
        ]
        sizes = []
        for found in zip(*itertools.chain(*shapes), strict=True):
            ranges[symbol := sympy.Dummy()] = symbols.Range(min(found), found[1], max(found))
            sizes.append(symbol if len(set(found)) > 1 else sympy.Integer(found[0]))
        specs.append(dataclasses.replace(alike[0], sizes=tuple(sizes)))
    return specs, ranges


def _as_cautious_as(first: CompiledModule, settings: Settings) -> Settings:
    """Settings that keep in float32 what calibration kept there in the first variant."""
    rows = first.precisions.rows if first.precisions else []
    kept = {(row.place, row.op) for row in rows if row.dtype == torch.float32}

    def rule(node: NodeFacts) -> str | None:
        place = ", ".join(filter(None, [*node.modules[-1:], node.source]))
        return "as in the first variant" if (place, str(node.op)) in kept else None

    rules = (*settings.autocast_rules, rule)
    return dataclasses.replace(settings, autocast_rules=rules, autocast_tolerance=None)
