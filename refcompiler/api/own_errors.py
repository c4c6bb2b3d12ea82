"""Measures the error that each layer of a quantised model adds, against the float model."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from refcompiler.errors import OptionError
from refcompiler.export.tracing import Examples
from refcompiler.ir import graphs
from refcompiler.runtime import tf32
from refcompiler.torch_compat import pytree
from refcompiler.tuning.accuracy import relative_error


def measure(
    reference: nn.Module, examples: Examples, values: Mapping[Node, torch.Tensor]
) -> dict[Node, float]:
    """The error of each node that is the result of one of the reference's layers with weights.

    The reference goes on from each such layer with the compiled model's value, not its own. So the
    next layer gets the same input in both, and no error is counted twice.
    """
    calls: dict[str, dict[str, list[Node]]] = collections.defaultdict(dict)  # by module, by call
    for node in values:
        keys = node.meta.get("nn_module_stack", {})
        for key, (path, _) in zip(keys, graphs.modules_around(node), strict=True):
            calls[path].setdefault(key, []).append(node)
    pending = {
        path: iter(calls[path].values())
        for path, module in reference.named_modules()
        if path in calls and any(x.dim() > 1 for x in module.parameters(recurse=False))
    }
    for layer, norm in _folded_norms(reference, examples, calls).items():
        pending[norm] = pending.pop(layer, iter(()))
    errors = {}

    def compare(path: str, module: nn.Module, args: Any, output: Any) -> Any:
        for expected in graphs.tensors_in(output)[:1] if path in pending else ():
            for node in reversed(next(pending[path], [])):
                if values[node].shape == expected.shape:
                    errors[node] = relative_error(values[node], expected)
                    actual = values[node].to(expected.dtype, copy=True)
                    return pytree.tree_map(lambda x: actual if x is expected else x, output)  # noqa: B023
        return None

    _run(reference, examples, compare)
    if not errors:
        raise OptionError("the reference has no layer of the same name and shape as the model's")
    return errors


def _folded_norms(
    reference: nn.Module, examples: Examples, present: Mapping[str, Any]
) -> dict[str, str]:
    """The batch norm after each layer, if the quantiser has folded it into that layer."""
    folded: dict[str, str] = {}
    last: list[Any] = ["", None]

    def note(path: str, module: nn.Module, args: Any, output: Any) -> None:
        if hasattr(module, "running_var") and path not in present and args[0] is last[1]:
            folded[last[0]] = path
        if output is not last[1]:
            last[:] = path, output

    _run(reference, examples, note)
    return folded


def _run(model: nn.Module, examples: Examples, hook: Callable[..., Any]) -> None:
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, examples)
    with contextlib.ExitStack() as hooks, torch.no_grad(), tf32.full_precision:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(functools.partial(hook, path)))
        model(*args, **kwargs)
