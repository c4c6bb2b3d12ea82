"""Estimates how much of the output's error each node causes, without building anything.

One pass finds the error that rounding adds at each node, and one backward pass finds how strongly
the outputs respond to that node. Their product is the node's share, to first order.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from refcompiler.autocast.planning import Plan
from refcompiler.calibration.batches import Data
from refcompiler.calibration.recorder import Recorder
from refcompiler.ir import graphs, ops
from refcompiler.ir.functional import FunctionalGraph
from refcompiler.lowering import subgraphs
from refcompiler.support import registry
from refcompiler.torch_compat import pytree

_BATCHES = 4


def shares(
    functional: FunctionalGraph, plan: Plan, data: Data, half_accumulation: bool
) -> dict[Node, float]:
    """Each half-precision node's share of the outputs' squared relative error; inf on overflow."""
    found = dict.fromkeys(plan.lowered, 0.0)
    for inputs in itertools.islice(data(), _BATCHES):
        for node, share in _one_batch(functional, plan, inputs, half_accumulation).items():
            found[node] = max(found[node], share)
    return found


class _Differentiable(Recorder):
    """Makes each computed float tensor require a gradient, so that autograd can reach it."""

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if (
            isinstance(value, torch.Tensor)
            and value.is_floating_point()
            and not value.requires_grad
        ):
            # Leave inputs and weights alone: batch norm rejects running statistics that require a
            # gradient.
            return value if n.op != "call_function" else value.detach().requires_grad_()
        return value


def _one_batch(
    functional: FunctionalGraph, plan: Plan, inputs: Sequence[Any], half_accumulation: bool
) -> dict[Node, float]:
    recorder = _Differentiable(functional.graph, lambda *_: None)
    recorder.garbage_collect_values = False
    with torch.enable_grad():
        outputs = _floats(recorder.run(*inputs, *functional.state)[0])
        values = {node: _floats(recorder.env[node]) for node in plan.lowered}
        gradients = _gradients(outputs, [x for tensors in values.values() for x in tensors])
    found: dict[Node, float] = collections.defaultdict(float)
    for node, exact in values.items():
        operands = [_rounded(recorder.env[source], plan.low) for source in node.all_input_nodes]
        op = ops.aten.reshape.default if node.target in ops.NEEDS_TRACED_STRIDES else None
        coarse = _floats(_rounded(subgraphs.call(node, op)(*operands), plan.low))
        choice = plan.choices[node]
        for x, y in zip(exact, coarse, strict=True):
            finite = x.isfinite()
            error = (
                torch.where(finite, y.double() - x.double(), 0)
                .square()
                .nan_to_num(math.inf, math.inf)
            )
            size = torch.where(finite, x.double(), 0).square()
            if half_accumulation and choice.multiply_adds and choice.facts:
                # Add an estimate of the error from rounding the running sum to float16.
                error = error + size.mean() * 2.0**-24 * choice.facts.depth / 32
            gradient = gradients.get(id(x))
            if error.isinf().any():
                found[node] = math.inf
            elif gradient is not None and gradient.isfinite().all() and gradient.any():
                found[node] += float((gradient.double().square() * error).sum())
            elif size.any():  # no usable gradient, as before a step function or an index
                found[node] += float(error.sum() / size.sum())
    return found


def _gradients(outputs: list[torch.Tensor], tensors: list[torch.Tensor]) -> dict[int, Any]:
    """The gradients, by tensor id, of a random projection of the normalised outputs."""
    generator = torch.Generator().manual_seed(0)
    outputs, tensors = ([x for x in group if x.requires_grad] for group in (outputs, tensors))
    directions = [
        torch.randn(x.shape, generator=generator).to(x)
        / x.detach().nan_to_num(0, 0, 0).norm().clamp_min(1e-30)
        for x in outputs
    ]
    try:
        gradients = torch.autograd.grad(outputs, tensors, directions, allow_unused=True)
    except (RuntimeError, ValueError):  # an op without a derivative, or no float output
        return {}
    return dict(zip(map(id, tensors), gradients, strict=True))


def _floats(value: Any) -> list[torch.Tensor]:
    return [x for x in graphs.tensors_in(value) if x.dtype in registry.FLOATS]


def _rounded(value: Any, low: torch.dtype) -> Any:
    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(low).to(x.dtype) if x.dtype in registry.FLOATS else x

    return pytree.tree_map_only(torch.Tensor, rounded, value)
