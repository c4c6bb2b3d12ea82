"""Makes a model return its gradients, so that the oracle can judge them like any other result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from refcompiler.testing import progress
from refcompiler.torch_compat import outside_dispatch_modes, pytree


def requiring_gradients(call: Any) -> Any:
    """A call's arguments, with every float tensor as a leaf that needs a gradient."""
    return pytree.tree_map_only(_is_float, lambda x: x.detach().requires_grad_(), call)


class WithGradients(nn.Module):
    """One training step without the update: the forward pass, and then the backward pass.

    `run` is the compiled form of `model`, and must use the model's own parameters and buffers.
    """

    def __init__(self, model: nn.Module, run: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self.model = model
        self._run = (model if run is None else run).__call__  # type: ignore[operator]

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        args, kwargs = requiring_gradients((args, kwargs))
        leaves = {
            name + pytree.keystr(path): x
            for name, nest in (("args", args), ("kwargs", kwargs))
            for path, x in pytree.tree_flatten_with_path(nest)[0]
            if _is_float(x)
        }
        leaves.update((name, x) for name, x in self.model.named_parameters() if x.requires_grad)
        labels = getattr(self.model, "labels", {})  # a model may have clearer names for them
        leaves = {labels.get(name, name): x for name, x in leaves.items()}
        with torch.enable_grad():
            outputs = self._run(*args, **kwargs)
            with progress.stage("backward"):
                gradients = _gradients(pytree.tree_leaves(outputs), leaves)
        results = {
            "forward": outputs,
            "gradients": gradients,
            "buffers": dict(self.model.named_buffers()),
        }
        # Autograd does not promise which gradients share memory, so all are copied.
        return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), results)


def _gradients(outputs: list[Any], leaves: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    floats = list(filter(_is_float, outputs))
    drawn = _seeds(tuple(x.shape for x in floats))
    seeds = [(x, seed.to(x, copy=True)) for x, seed in zip(floats, drawn, strict=True)]
    seeds = [(x, seed) for x, seed in seeds if x.requires_grad]
    if not (seeds and leaves):
        return {}
    tensors, weights = zip(*seeds, strict=True)
    found = torch.autograd.grad(tensors, [*leaves.values()], weights, materialize_grads=True)
    return {name: x.to_dense() for name, x in zip(leaves, found, strict=True)}


@functools.lru_cache(maxsize=16)
def _seeds(shapes: tuple[torch.Size, ...]) -> list[torch.Tensor]:
    """The outputs' gradients. Drawn once and unseen, so as not to pass for the case's ops."""
    # Multiples of 1/16 are the same in every float dtype, so the float64 run gets the same ones.
    generator = torch.Generator().manual_seed(0)
    with outside_dispatch_modes():
        return [torch.randint(-32, 33, shape, generator=generator) / 16 for shape in shapes]


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
