"""Gives a program the optimisation profiles that its `Input`s name."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy

from refcompiler.errors import OptionError
from refcompiler.export import coverage, ranges
from refcompiler.ir import symbols
from refcompiler.ir.program import Program
from refcompiler.ir.symbols import Range
from refcompiler.options.inputs import Input


def attach(program: Program, leaves: Sequence[Any]) -> Program:
    """A variant gets the profiles whose opt shapes it takes. A plain range is one profile."""
    signature = program.signature
    inputs = [x for x in leaves if isinstance(x, Input)]
    counts = {len(x.profiles) for x in inputs if x.profiles}
    if len(counts) > 1:
        raise OptionError(f"the Inputs must have the same number of profiles, not {sorted(counts)}")
    profiles = [signature.ranges] if signature.ranges and not counts else []
    for number in range(max(counts, default=0) if signature.ranges else 0):
        asked = [Range(*bounds) for x in inputs for bounds in zip(*x.bounds(number), strict=True)]
        if coverage.accepted_by(signature, leaves)(tuple(bounds.opt for bounds in asked)):
            narrowed = dict(signature.ranges)
            for size, bounds in zip(coverage.sizes_of(signature.specs, leaves), asked, strict=True):
                if form := symbols.linear_form(size):
                    low, _, high = narrowed[form[0]]
                    narrowed[form[0]] = ranges.clamp(ranges.solved(form, bounds), low, high)
            usual: dict[sympy.Symbol, int] = {s: bounds.opt for s, bounds in narrowed.items()}
            profiles.append(ranges.buildable(narrowed, signature.guards, usual))
    signature = dataclasses.replace(signature, profiles=tuple(profiles))
    return dataclasses.replace(program, signature=signature)
