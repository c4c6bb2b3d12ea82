"""Seeded random programs, on which a correct backend must agree with eager.

They vary along the same axes as the suite's cases: fusion patterns and their near misses, in-place
ops, the layouts of the inputs, and shapes that change between calls.
"""

import dataclasses
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from refcompiler.testing.shrinking import patterns
from refcompiler.testing.shrinking.program import Program, Step, copy
from refcompiler.testing.templates.operands import LAYOUTS, laid_out

_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33)
_MOST_ELEMENTS = 20_000
_CPU = torch.device("cpu")
_MOST_TRIES = 500
_SHARE_WITH_PATTERN = _SHARE_WITH_NEW_SHAPE = 0.35
_LARGEST = 300  # beyond it float16 soon overflows

# In a template, x and y are earlier values, d and e dimensions of x, and n a small number.
# EXACT ops do no rounding. DISCONTINUOUS ops take only operands that were never rounded, since a
# difference in the last bit could change their result completely.
EXACT = """
    {x}.transpose({d}, {e}) | {x}.flip({d}) | {x}.roll({n}, {d}) | {x}.unsqueeze({d})
    {x}.flatten({d}) | {x}.narrow({d}, 1, {x}.shape[{d}] - 1) | {x}.narrow({d}, 0, 1)
    {x}[..., ::2] | {x}.select({d}, -1) | torch.cat([{x}, {y}], {d}) | torch.stack([{x}, {y}], {d})
    F.pad({x}, (1, {n})) | F.pad({x}, (0, 1, {n}, 0)) | F.pad({x}, (1, 1, 1, 1), 'reflect')
    {x}.chunk(2, {d})[-1] | {x}.tril({n} - 2) | -{x} | {x}.abs() | {x}.relu() | {x}.clamp(-1, {n})
    torch.maximum({x}, {y}) | torch.minimum({x}, {y}) | {x}.amax({d}, True) | {x}.amin({d})
    {x}.sort({d}).values | {x}.repeat_interleave(2, {d})
"""
DISCONTINUOUS = """
    torch.where({x} > {y}, {x}, -{y}) | {x}.masked_fill({y} <= 0, {n}) | {x}.floor() | {x}.sign()
    {x}.gather({d}, {y}.argmax({d}, True)) | {x}.gather({d}, {y}.argsort(dim={d}, stable=True))
    ({x} >= {y}).to({x}.dtype)
"""
# These write to x, and so to whatever it views. They round nothing, so exact values stay exact.
IN_PLACE = """
    {x}.neg_() | {x}.clamp_(-1, {n}) | {x}.narrow({d}, 0, 1).mul_(2) | {x}.select({d}, -1).abs_()
    {x}[..., 1:].copy_({x}[..., :-1].clone()) | {x}.copy_({x}.flip({d})) | {x}[..., ::2].fill_({n})
"""
INTEGER = """
    {x} // ({y}.abs() + 1) | {x} % -{n} | torch.div({x}, -{n}, rounding_mode='trunc') | {x} ^ {y}
    {x}.fmod({n}) | {x} & {n} | ~{x} | {x} >> 1 | {x}.long()
"""
ARITHMETIC = """
    {x} + {y} | {x} - {y} | {x} * {y} | torch.add({x}, {y}, alpha={n}) | {x} * {n} + 1 | {n} - {x}
    {x}.sum({d}, True) | {x}.sum(({d}, {e})) | {x}.cumsum({d}) | {x}.square()
    {x}.clone().sub_({y})
"""
FLOAT = """
    {x} / ({y}.abs() + 1) | {x}.tanh() | {x}.sigmoid() | F.gelu({x}) | F.silu({x}) | F.softplus({x})
    F.leaky_relu({x}, 0.2) | F.hardswish({x}) | ({x}.abs() + 1).log() | ({x}.square() + 1).rsqrt()
    {x}.softmax({d}) | {x}.log_softmax({d}) | {x}.logsumexp({d}, True) | {x}.mean({d}, True)
    {x} - {x}.mean({d}, True) | {x}.var({d}, keepdim=True) | F.avg_pool2d({x}, 3, 2, 1)
    F.layer_norm({x}, {x}.shape[-1:], eps=0.1) | F.group_norm({x}, 1, eps=0.1) | {x} @ {y}.mT
    F.interpolate({x}, scale_factor=2.0, mode='bilinear') | {x}.float()
    F.max_pool2d({x}, 2, ceil_mode=True) | F.interpolate({x}, scale_factor=2.0)
    F.scaled_dot_product_attention({x}.tanh(), {y}.tanh(), {y})
"""
LAYERS = """
    F.linear({x}, {w}, {b}) | F.linear({x}, {w}) | F.conv2d({x}, {w}, {b}, padding=1)
    F.conv2d({x}, {w}, {b}, stride=2) | F.conv2d({x}, {w}, None, padding=2, dilation=2)
"""


class _Family(NamedTuple):
    templates: list[str]
    weight: int
    fits: Callable[[torch.Tensor, bool], bool]  # takes x, and whether the operands are exact
    is_exact: bool = False  # whether exact operands give an exact result


def _split(text: str) -> list[str]:
    return [part.strip() for line in text.strip().splitlines() for part in line.split(" | ")]


_FAMILIES = [
    _Family(_split(EXACT), 4, lambda x, exact: True, is_exact=True),
    _Family(_split(DISCONTINUOUS), 1, lambda x, exact: exact, is_exact=True),
    _Family(_split(IN_PLACE), 2, lambda x, exact: True, is_exact=True),
    _Family(_split(INTEGER), 3, lambda x, exact: not x.is_floating_point()),
    _Family(_split(ARITHMETIC), 4, lambda x, exact: True),
    _Family(_split(FLOAT), 4, lambda x, exact: x.is_floating_point()),
    _Family(_split(LAYERS), 3, lambda x, exact: x.is_floating_point() and x.dim() > 1),
]


def generate(seed: int, device: torch.device, dtypes: list[torch.dtype]) -> Program:
    """The same program for a seed, on any machine."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = draw.choice(dtypes)

    def tensor(*shape: int, dtype: torch.dtype, scale: float = 1) -> torch.Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float64) * scale
        return (values if dtype.is_floating_point else values * 5).to(dtype)

    shape = [draw.choice(_SIZES[:9]) for _ in range(draw.choice((1, 2, 3, 3, 4, 4, 4)))]
    shape[-1] = draw.choice(_SIZES)
    layouts = {name: draw.choice([None] * len(LAYOUTS) + [*LAYOUTS]) for name in ("in0", "in1")}
    pattern = patterns.draw(draw, dtype) if draw.random() < _SHARE_WITH_PATTERN else None

    def arguments(shape: list[int]) -> dict[str, torch.Tensor]:
        found = {}
        for name, layout in layouts.items():
            dense, view = laid_out(tuple(shape), layout)
            found[name] = eval(f"x{view}", {"x": tensor(*dense, dtype=dtype)})
        return {**found, **(pattern.arguments(generator) if pattern else {})}

    calls = [arguments(shape), arguments(shape)]
    steps = list(pattern.steps) if pattern else []
    weights = pattern.weights(generator) if pattern else {}
    made = Program(steps, [], calls[:1], weights, patterns.definitions(_CPU)).evaluate()[0]
    # The steps that follow work on copies, since some write to their operands.
    values = {name: copy(x) for name, x in made.items() if name not in weights and _is_usable(x)}
    exact = set(layouts)
    values = values or {"in0": copy(made["in0"])}
    length = len(steps) + draw.randint(3, 10) // (2 if pattern else 1)
    for _ in range(_MOST_TRIES):
        if len(steps) == length:
            break
        x, y = list(values)[-draw.choice((1, 1, 1, 2)) % len(values)], draw.choice(list(values))
        family = draw.choices(_FAMILIES, [family.weight for family in _FAMILIES])[0]
        template, operand, name = draw.choice(family.templates), values[x], f"v{len(steps)}"
        are_exact = x in exact and (y in exact or "{y}" not in template)
        if not family.fits(operand, are_exact):
            continue
        # Eager can write to one row of an expanded tensor, but no graph can express that.
        if template in _split(IN_PLACE) and any(0 in value.stride() for value in values.values()):
            continue
        new = {}
        if "{w}" in template:
            window = [draw.choice((1, 3))] * 2 if "conv" in template else []
            width = draw.choice((4, 8, 16))
            fan = [operand.shape[-3 if window and operand.dim() > 2 else -1], *window]
            scale = torch.Size(fan).numel() ** -0.5
            new[f"w{name}"] = tensor(width, *fan, dtype=operand.dtype, scale=scale)
            new[f"b{name}"] = tensor(width, dtype=operand.dtype)
        d, e = (draw.randrange(operand.dim()) for _ in "de")
        fields = {"x": x, "y": y, "d": d, "e": e, "n": draw.randint(2, 4)}
        step = Step(name, template.format(**fields, w=f"w{name}", b=f"b{name}"))
        if (result := _usable_result(step, {**values, **new})) is not None:
            steps.append(step)
            values[name] = result
            weights.update(new)
            if (family.is_exact and are_exact) or not result.is_floating_point():
                exact.add(name)
    program = Program(steps, [], calls, weights, patterns.definitions(_CPU))
    if draw.random() < _SHARE_WITH_NEW_SHAPE:
        # Some steps fix a size, so look for a dimension that may grow.
        for dim in draw.sample(range(len(shape)), len(shape)):
            grown = arguments([size + 3 * (axis == dim) for axis, size in enumerate(shape)])
            longer = dataclasses.replace(program, calls=[*calls, grown])
            if shape[dim] > 1 and _runs(longer):
                program = longer
                break
    known = {**values, **made, **weights}
    program = program.keeping(steps, [{**known, **call} for call in program.calls])
    imports = {name: patterns.definitions(device)[name] for name in program.imports}
    calls = [_to(call, device) for call in program.calls]
    return Program(steps, program.outputs, calls, _to(program.weights, device), imports)


def _runs(program: Program) -> bool:
    try:
        program.evaluate()
    except (RuntimeError, ValueError, IndexError):
        return False
    return True


def _usable_result(step: Step, values: dict[str, Any]) -> torch.Tensor | None:
    """The step's result, or None if it raises or its size or magnitude is out of range."""
    scope = {"torch": torch, "F": torch.nn.functional}
    try:
        # First on copies, so that a step which is then refused has written to nothing.
        trial = eval(
            step.expression,
            {**scope, **{name: copy(values[name]) for name in step.reads & values.keys()}},
        )
    except (RuntimeError, ValueError, IndexError, TypeError):
        return None
    return eval(step.expression, {**scope, **values}) if _is_usable(trial) else None


def _is_usable(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.dtype == torch.bool:
        return False
    is_sized = 0 < x.dim() <= 5 and 0 < x.numel() <= _MOST_ELEMENTS
    return is_sized and bool(0.01 < x.abs().max() <= _LARGEST)


def _to(tensors: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    """Move each tensor with its whole storage, so that it keeps its strides and offset."""

    def moved(x: torch.Tensor) -> torch.Tensor:
        storage = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0).to(device)
        return storage.as_strided(x.shape, x.stride(), x.storage_offset())

    return {name: moved(x) for name, x in tensors.items()}
