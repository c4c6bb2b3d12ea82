"""Runs a TensorRT network on the CPU, layer by layer, to check conversion without a GPU.

It reads only the `INetworkDefinition` and follows TensorRT's rules, not PyTorch's, so a wrong
converter gives a wrong number here too.
"""

from collections.abc import Sequence
from typing import Any

import torch

from refcompiler.conversion.translate import Translation
from refcompiler.errors import TensorRTError, first_line
from refcompiler.runtime.simulator import layers
from refcompiler.runtime.simulator.models import require


class Simulator:
    executor = "simulator"

    def __init__(self, translation: Translation, plan: Any = None) -> None:
        net, self._plan = translation.net, plan
        self._inputs = [binding.name for binding in translation.bindings.inputs]
        self._outputs = [binding.name for binding in translation.bindings.outputs]
        added = map(net.definition.get_layer, range(net.definition.num_layers))
        self._steps = _in_order([_Step(layer, net) for layer in added])
        last_reader = {name: step for step in self._steps for name in step.inputs if name}
        for name, step in last_reader.items():
            if name not in self._outputs:
                step.frees.append(name)

    @property
    def layer_kinds(self) -> set[str]:
        return {step.kind for step in self._steps}

    def serialize(self) -> Any:
        """The engine that was built from the network, which a GPU can run."""
        return self._plan

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            try:
                result = step.compute(*(tensors[name] if name else None for name in step.inputs))
            except (RuntimeError, IndexError) as error:
                raise TensorRTError(f"simulated layer {step.name}: {first_line(error)}") from error
            results = result if isinstance(result, tuple) else (result,)
            for (name, dtype), part in zip(step.outputs.items(), results, strict=True):
                tensors[name] = layers.cast(part, dtype)
            for name in step.frees:
                del tensors[name]
        return [
            tensors[name].clone(memory_format=torch.contiguous_format) for name in self._outputs
        ]


class _Step:
    def __init__(self, layer: Any, net: Any) -> None:
        self.name, self.kind = layer.name, net.trt.ILayer.type.fget(layer).name
        if self.kind not in layers.LAYERS:
            raise TensorRTError(f"the simulator has no {self.kind} layer")
        model = layers.LAYERS[self.kind]
        sources = [layer.get_input(index) for index in range(layer.num_inputs)]
        self.inputs = [None if source is None else source.name for source in sources]
        self.outputs: dict[str, torch.dtype] = {}
        self.frees: list[str] = []
        layer.__class__ = getattr(net.trt, model.class_name)  # exposes the attributes of its kind
        try:
            for result in map(layer.get_output, range(layer.num_outputs)):
                dtype = net.library.torch_dtypes.get(result.dtype)
                require(dtype is not None, f"the dtype {result.dtype.name} is not modelled")
                self.outputs[result.name] = dtype
            self.compute = model.computation(layer, net.layer_weights.get(self.name, []))
        except RuntimeError as error:
            raise TensorRTError(f"cannot simulate {self.name}: {error}") from error


def _in_order(steps: list[_Step]) -> list[_Step]:
    """Sort steps topologically: `set_input` can give a layer an input that was added after it."""
    makers = {name: step for step in steps for name in step.outputs}
    ordered: dict[_Step, None] = {}

    def visit(step: _Step) -> None:
        for name in step.inputs:
            if name in makers and makers[name] not in ordered:
                visit(makers[name])
        ordered[step] = None

    for step in steps:
        visit(step)
    return list(ordered)
