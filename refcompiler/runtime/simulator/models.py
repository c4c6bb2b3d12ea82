"""Says how much of a kind of layer the simulator models, and refuses a layer that needs more.

A layer's settings are found from its class in TensorRT's bindings. So a setting that no model
mentions is refused, rather than ignored.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from refcompiler.conversion.library import INT4

Compute = Callable[..., Any]

_NOT_IN_NUMPY = (torch.bfloat16, torch.float8_e4m3fn, INT4)
_WEIGHTS = ("weights", "kernel", "bias")  # in the order of the arguments of `add_<kind>`


@dataclasses.dataclass(frozen=True)
class LayerModel:
    class_name: str  # in TensorRT's bindings
    prepare: Callable[..., Compute]  # gets the layer, and its weights by name
    inputs: float  # how many of the layer's inputs are modelled
    free: Sequence[str]  # the settings for which every value is modelled, or has no effect
    only: Mapping[str, Collection[Any]]  # the other settings, with their values; enums by name

    def computation(self, layer: Any, stored: Sequence[Tensor]) -> Compute:
        """What a layer of this class computes. `stored` has the tensors given as its weights."""
        for index in range(layer.num_inputs):
            modelled = index < self.inputs or layer.get_input(index) is None
            require(modelled, f"its input {index} is not modelled")
        weights, unclaimed = {}, list(stored)
        for name, member in vars(type(layer)).items():
            if name in _WEIGHTS:
                weights[name] = _as_tensor(getattr(layer, name), unclaimed)
            elif isinstance(member, property) and name not in self.free:
                value = None
                with contextlib.suppress(RuntimeError):  # some cannot be read until they are set
                    value = getattr(layer, name)
                text = str(getattr(value, "name", value))  # `Dims` cannot be compared with None
                modelled = text in map(str, self.only.get(name, ()))
                require(modelled, f"its setting {name}={text} is not modelled")
        return self.prepare(layer, **weights)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise RuntimeError(otherwise)


def _as_tensor(weights: Any, unclaimed: list[Tensor]) -> Tensor | None:
    """A layer's weights, or None if it has none. A stored tensor is used once, and not copied."""
    if not weights.size:
        return None
    is_array = isinstance(weights, np.ndarray)  # if NumPy lacks the dtype, only the size is told
    for index, x in enumerate(unclaimed):
        fits = x.data_ptr() == weights.ctypes.data if is_array else x.dtype in _NOT_IN_NUMPY
        if fits and x.numel() * (2 if x.dtype == INT4 else 1) == weights.size:
            return unclaimed.pop(index)
    require(is_array, "its weights cannot be read back: pass them as a torch tensor")
    return torch.from_numpy(weights.copy())
