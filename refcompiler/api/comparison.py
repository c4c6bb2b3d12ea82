"""`compare_layers`: finds the first layer at which a compiled model diverges from eager."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from refcompiler import pipeline
from refcompiler.api import own_errors
from refcompiler.autocast import planning
from refcompiler.calibration import batches
from refcompiler.errors import OptionError
from refcompiler.export import exported, tracing
from refcompiler.ir import graphs, quantized
from refcompiler.ir.precision_report import short_name
from refcompiler.options.settings import Settings, calibration_loader
from refcompiler.tuning import accuracy, budget


class Layer(NamedTuple):
    name: str
    op: str
    module: str
    source: str  # "file:line"
    dtype: torch.dtype
    error: float  # relative to eager, errors carried in from earlier layers included


@dataclasses.dataclass(frozen=True)
class Comparison:
    layers: list[Layer]
    threshold: float
    executor: str
    has_reference: bool = False  # then each error is the layer's own, against the reference model

    @property
    def first_loss(self) -> Layer | None:
        """The first layer whose error is above the threshold."""
        return next((layer for layer in self.layers if layer.error > self.threshold), None)

    def __str__(self) -> str:
        first = self.first_loss
        if self.has_reference:
            first = max(self.layers, key=lambda layer: layer.error)
            verdict = f"{first.module or first.name} adds the most error: {first.error:.3g}"
        elif first is None:
            verdict = f"No layer is further than {self.threshold:g} from eager"
        else:
            where = ", ".join(filter(None, (first.module, first.source)))
            verdict = f"Accuracy is first lost at {first.name} ({where}): error {first.error:.3g}"
        width = max((len(layer.name) for layer in self.layers), default=0)
        lines = [
            f"{'>' if layer is first else ' '} {layer.name:{width}}  {short_name(layer.dtype):8}  "
            f"{layer.error:9.2e}  {layer.module}"
            for layer in self.layers
        ]
        return "\n".join([f"{verdict}, on the {self.executor} executor", *lines])


def compare_layers(
    module: Any,
    inputs: Any = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    threshold: float = 1e-2,
    reference: torch.nn.Module | None = None,
    **options: Any,
) -> Comparison:
    """Compile with every float value as an output, and compare each with eager's on `inputs`.

    The arguments are those of `compile`, with real tensors for inputs. `reference` is the model
    before it was quantised: with it, each layer that has weights is listed with the error that it
    adds itself.
    """
    settings = Settings.from_options(options)
    if not isinstance(reference, torch.nn.Module | None):
        raise OptionError(f"reference must be an nn.Module, not {type(reference).__name__}")
    given = tracing.gather_examples(inputs, None, kwarg_inputs)
    program = exported.capture(module, given, settings.device)
    examples = program.examples
    if examples is None:
        raise OptionError("compare_layers needs example tensors, not Inputs")
    data = batches.source(calibration_loader(options), program)
    planned = pipeline.Compilation(program, settings, data).run(through=pipeline.plan_precisions)
    if settings.autocast_tolerance is not None and data is not None:
        planned.plan = budget.search(planned, data).plan
    graph = planned.functional.graph
    graphs.remove_dead_code(graph)
    weights = quantized.weights_in(graph)
    nodes = [
        node
        for node in graph.nodes
        if node.op == "call_function"
        and torch.is_tensor(graphs.value(node))
        and planning.floats_in([node])
        and node not in weights
    ]
    graph.output_node().args = ((tuple(nodes), graphs.outputs(graph)[1]),)
    # Given a plan, even an empty one, the later passes work on a copy of the graph. That leaves the
    # original intact, to run in PyTorch as the reference.
    plan = planned.plan or planning.Plan(torch.float16, {}, keeps_output_dtypes=False)
    planned.plan = dataclasses.replace(plan, keeps_output_dtypes=False)
    compiled = planned.run().module
    [found] = accuracy.errors(planned, compiled, lambda: [examples])
    copies = [x.clone() if torch.is_tensor(x) else x for x in examples]
    values = dict(zip(nodes, compiled.run(copies, compiled.check(copies)), strict=True))
    errors = dict(zip(nodes, found, strict=True))
    if reference is not None:
        assert program.call is not None
        errors = own_errors.measure(reference, program.call.spec.unflatten(examples), values)
    layers = [
        Layer(
            graphs.origin_name(node),
            graphs.op_name(node),
            graphs.module_path(node),
            graphs.source_line(node),
            values[node].dtype,
            error,
        )
        for node, error in errors.items()
    ]
    return Comparison(layers, threshold, compiled.executor, reference is not None)
