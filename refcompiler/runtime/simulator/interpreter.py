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

Tensors = dict[str, torch.Tensor]  # by their names in the network


class Simulator:
    executor = "simulator"

    def __init__(self, translation: Translation, plan: Any = None) -> None:
        net, self._plan = translation.net, plan
        self._inputs = [binding.name for binding in translation.bindings.inputs]
        self._outputs = [binding.name for binding in translation.bindings.outputs]
        self._copied = [x.name for x in translation.bindings.outputs if x.aliases is None]
        added = map(net.definition.get_layer, range(net.definition.num_layers))
        steps: list[Any] = [_Step(layer, net) for layer in added]
        self.layer_kinds = {step.kind for step in steps}
        for name in dict.fromkeys(step.loop for step in steps if step.loop):
            loop = _Loop(name, steps)
            steps = [*(step for step in steps if step not in loop.members), loop]
        self._steps = _in_order(steps)
        last_reader = {name: step for step in self._steps for name in step.inputs if name}
        for name, step in last_reader.items():
            if name not in self._outputs:
                step.frees.append(name)

    def serialize(self) -> Any:
        """The engine that was built from the network, which a GPU can run."""
        return self._plan

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            try:
                step.run(tensors)
            except (RuntimeError, IndexError) as error:
                raise TensorRTError(f"simulated layer {step.name}: {first_line(error)}") from error
            for name in step.frees:
                del tensors[name]
        for name in self._copied:
            tensors[name] = tensors[name].clone(memory_format=torch.contiguous_format)
        return [tensors[name] for name in self._outputs]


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
        self.loop = layer.loop.name if hasattr(layer, "loop") else None  # if on a loop's boundary
        try:
            for result in map(layer.get_output, range(layer.num_outputs)):
                dtype = net.library.torch_dtypes.get(result.dtype)
                require(dtype is not None, f"the dtype {result.dtype.name} is not modelled")
                self.outputs[result.name] = dtype
            self.compute = model.computation(layer, net.layer_weights.get(self.name, []))
        except RuntimeError as error:
            raise TensorRTError(f"cannot simulate {self.name}: {error}") from error

    def run(self, tensors: Tensors) -> None:
        result = self.compute(*(tensors[name] if name else None for name in self.inputs))
        results = result if isinstance(result, tuple) else (result,)
        for (name, dtype), part in zip(self.outputs.items(), results, strict=True):
            tensors[name] = layers.cast(part, dtype)


class _Loop:
    """A loop as one step. Its body is every layer between its boundary layers."""

    kind, loop = "LOOP", None

    def __init__(self, name: str, steps: list[Any]) -> None:
        def boundary(kind: str) -> list[Any]:
            return [step for step in steps if step.loop == name and step.kind == kind]

        self.name, self.frees = name, list[str]()
        self._limits, self._writers = boundary("TRIP_LIMIT"), boundary("LOOP_OUTPUT")
        self._readers, self._carriers = boundary("ITERATOR"), boundary("RECURRENCE")
        inside = {x for step in self._readers + self._carriers for x in step.outputs}
        self._body = []
        for step in _in_order([step for step in steps if step.loop != name]):
            if not inside.isdisjoint(step.inputs):
                self._body.append(step)
                inside.update(step.outputs)
        if len(self._limits) != 1 or not all(type(x) is _Step and not x.loop for x in self._body):
            raise TensorRTError(f"cannot simulate {name}: it holds a loop, or has no count")
        self.members = {*self._body, *(step for step in steps if step.loop == name)}
        self.inputs = list({x for step in self.members for x in step.inputs} - inside)
        self.outputs = [x for step in self._writers for x in step.outputs]

    def run(self, outer: Tensors) -> None:
        tensors, [limit] = dict(outer), self._limits

        def carry(source: int) -> None:
            carried = {x: tensors[s.inputs[source]] for s in self._carriers for x in s.outputs}
            tensors.update(carried)

        carry(0)
        turns: dict[Any, list[torch.Tensor]] = {step: [] for step in self._writers}
        for turn in range(limit.compute(tensors[limit.inputs[0]])):
            for step in self._readers:
                [name] = step.outputs
                tensors[name] = step.compute(tensors[step.inputs[0]], turn)
            for step in self._body:
                step.run(tensors)
            for step, values in turns.items():
                values.append(tensors[step.inputs[0]])
            carry(1)
        for name, (step, values) in zip(self.outputs, turns.items(), strict=True):
            outer[name] = step.compute(values, *(tensors[x] for x in step.inputs if x))


def _in_order(steps: list[Any]) -> list[Any]:
    """Sort steps topologically: `set_input` can give a layer an input that was added after it."""
    makers = {name: step for step in steps for name in step.outputs}
    ordered: dict[Any, None] = {}

    def visit(step: Any) -> None:
        # A recurrence's second input comes from the turn before, and would close a cycle.
        for name in step.inputs[: 1 if step.kind == "RECURRENCE" else None]:
            if name in makers and makers[name] not in ordered:
                visit(makers[name])
        ordered[step] = None

    for step in steps:
        visit(step)
    return list(ordered)
