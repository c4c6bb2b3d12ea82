"""Seeded random programs, on which a correct backend must agree with eager."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from refcompiler.testing.shrinking.program import Program, Step

_IMPORTS = {"F": "import torch.nn.functional as F"}
_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33)
_MOST_ELEMENTS = 20_000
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
    inputs = {name: tensor(*shape, dtype=dtype) for name in ("a", "b")}
    values, exact = dict(inputs), set(inputs)
    steps: list[Step] = []
    weights: dict[str, torch.Tensor] = {}
    length = draw.randint(3, 10)
    while len(steps) < length:
        x, y = list(values)[-draw.choice((1, 1, 1, 2))], draw.choice(list(values))
        family = draw.choices(_FAMILIES, [family.weight for family in _FAMILIES])[0]
        template, operand, name = draw.choice(family.templates), values[x], f"v{len(steps)}"
        are_exact = x in exact and (y in exact or "{y}" not in template)
        if not family.fits(operand, are_exact):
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
    calls = [inputs, {name: tensor(*shape, dtype=dtype) for name in inputs}]
    whole = Program(
        steps, [], [_to(call, device) for call in calls], _to(weights, device), _IMPORTS
    )
    values_by_call = [{**values, **whole.weights, **call} for call in whole.calls]
    return whole.keeping(steps, values_by_call)


def _usable_result(step: Step, values: dict[str, Any]) -> torch.Tensor | None:
    """The step's result, or None if it raises or its size or magnitude is out of range."""
    try:
        result = eval(step.expression, {"torch": torch, "F": torch.nn.functional, **values})
    except (RuntimeError, ValueError, IndexError, TypeError):
        return None
    is_sized = result.dim() > 0 and 0 < result.numel() <= _MOST_ELEMENTS and result.dim() <= 5
    return result if is_sized and 0.01 < result.abs().max() <= _LARGEST else None


def _to(tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}
