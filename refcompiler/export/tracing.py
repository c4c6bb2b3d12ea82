"""`trace`: run `torch.export` on example tensors or `Input`s."""

import contextlib
import copy
import functools
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from refcompiler import torch_compat
from refcompiler.errors import ExportError, LimitError, OptionError, RefCompilerError, first_line
from refcompiler.export import counting, ranges, state
from refcompiler.export.paths import Path
from refcompiler.ir import graphs, records, recurrence
from refcompiler.ir.signature import InputSpec
from refcompiler.options import limits
from refcompiler.options.inputs import Input
from refcompiler.torch_compat import ValueRanges, pytree

Examples = tuple[tuple[Any, ...], dict[str, Any]]

DRAWN = "refcompiler_drawn"  # marks a random example made for an Input: not calibration data
_SWITCHES = ("observer_enabled", "fake_quant_enabled")


def gather_examples(inputs: Any, arg_inputs: Any, kwarg_inputs: Any) -> Examples | None:
    """The example call as `(args, kwargs)`; None if the caller gave none."""
    if inputs is not None and arg_inputs is not None:
        raise OptionError("inputs and arg_inputs are two names for one argument: give only one")
    if kwarg_inputs is not None and not isinstance(kwarg_inputs, Mapping):
        raise OptionError(f"kwarg_inputs must be a dict, not {type(kwarg_inputs).__name__}")
    args = arg_inputs if inputs is None else inputs
    limits.check_nesting(args, "the inputs")
    limits.check_nesting(kwarg_inputs and dict(kwarg_inputs), "the keyword inputs")
    if args is None and kwarg_inputs is None:
        return None
    args = () if args is None else tuple(args) if type(args) in (list, tuple) else (args,)
    return records.as_tuples((args, dict(kwarg_inputs or {})))


def weights_of(module: nn.Module) -> list[torch.Tensor]:
    return list(itertools.chain(module.parameters(), module.buffers()))


def choose_device(weights: Iterable[Any], inputs: Iterable[Any]) -> torch.device:
    """The GPU that holds an input or a weight; else the CPU, if the examples are there."""
    examples = graphs.tensors_in(list(inputs))
    for tensor in examples + graphs.tensors_in(list(weights)):
        if tensor.is_cuda:
            return tensor.device
    if examples or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def has_range(leaf: Any) -> bool:
    return isinstance(leaf, Input) and leaf.min_shape != leaf.max_shape


def prepared(module: nn.Module, inputs: list[Any], device: torch.device) -> nn.Module:
    """The module, or a copy if its weights cannot be traced on this device as they are."""
    _check_values(module, inputs)
    if all(weight.device == device and not weight.is_inference() for weight in weights_of(module)):
        return module
    with torch.inference_mode(False):
        return copy.deepcopy(module).to(device)


def export(
    module: nn.Module, examples: Examples, device: torch.device | None, path: Path | None = None
) -> ExportedProgram:
    """With a `path` to record in, the model may fix a size that has a range."""
    leaves, spec = pytree.tree_flatten(examples)
    device = device or choose_device(weights_of(module), leaves)
    module = prepared(module, leaves, device)
    ranged = list(filter(has_range, leaves))
    # Export would make a dynamic size of 1 a constant, so it is traced as 2. If that breaks a
    # relation between the inputs' sizes, try again with the max shapes.
    raised = any(_traced_shape(leaf, False) != leaf.opt_shape for leaf in ranged)
    module = _naming_keywords(module, examples) if ranged else module
    kind, failure = Dim.AUTO if path else Dim.DYNAMIC, None
    for largest in (False, True) if raised else (False,):
        shapes: Any = ShapesCollection()
        args, kwargs = pytree.tree_unflatten(
            [_example(leaf, device, largest, shapes, kind) for leaf in leaves], spec
        )
        try:
            # Export would run under the caller's autocast state without recording it.
            with (
                torch.autocast(device.type, enabled=False),
                (path or Path()).recorded(module, leaves) if ranged else contextlib.nullcontext(),
            ):
                program = _trace(module, args, kwargs, shapes if ranged else None)
        except (torch.OutOfMemoryError, RefCompilerError, Warning):
            raise
        except Exception as error:
            failure = failure or error
        else:
            _restore_lower_bounds(program, leaves)
            return program
    assert failure is not None
    advice = " If the model runs on these inputs, try ir='torch_compile'."
    if isinstance(failure, GuardOnDataDependentSymNode):
        advice = " For control flow that depends on data, use ir='torch_compile'."
    raise ExportError(
        f"{_cause(failure)}\ntorch.export could not capture {type(module).__name__}.{advice}"
    ) from failure


def _trace(module: nn.Module, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
    def up_to(nodes: int) -> ExportedProgram:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch_compat.unguarded_pooling(),
            torch_compat.positive_divisors(),
            mock.patch.object(math, "sqrt", _sqrt),
            recurrence.any_length(),
            _fixed_switches(module),
            state.recorded(module, nodes),
            module.register_forward_pre_hook(
                lambda _, *call: records.restored(call), prepend=True, with_kwargs=True
            ),
        ):
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)

    # Tracing up to the limit takes minutes, so a graph that turns out long is counted first.
    with contextlib.suppress(LimitError):
        return up_to(limits.MAX_NODES // 10)
    counting.check_op_count(module, *records.restored((args, kwargs)))
    return up_to(limits.MAX_NODES)


@contextlib.contextmanager
def _fixed_switches(module: nn.Module) -> Iterator[None]:
    """A `FakeQuantize` branches on two buffers. Export can follow that if they are lists."""
    with contextlib.ExitStack() as stack:
        for name, part in module.named_modules():
            if not all(torch.is_tensor(getattr(part, key, None)) for key in _SWITCHES):
                continue
            if hasattr(part, "is_symmetric_quant"):  # the fused kind passes them to an op
                continue
            switches = {key: getattr(part, key).tolist() for key in _SWITCHES}
            if switches["observer_enabled"][0]:
                raise ExportError(
                    f"{name or 'the model'} is a FakeQuantize that still observes, so each call "
                    "changes its scale. Freeze it with "
                    "model.apply(torch.ao.quantization.disable_observer)"
                )
            stack.enter_context(mock.patch.dict(vars(part), switches))
        yield


def _sqrt(x: Any, /, plain: Any = math.sqrt) -> Any:
    """`math.sqrt` would make a dynamic size a constant, as in `scores / math.sqrt(length)`."""
    return torch.sym_sqrt(x) if isinstance(x, torch.SymInt | torch.SymFloat) else plain(x)


def _check_values(module: nn.Module, inputs: list[Any]) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise ExportError("a TorchScript module cannot be exported; give the module it came from")
    for name, part in module.named_modules():
        if isinstance(getattr(part, "_packed_params", None), torch.ScriptObject):
            raise ExportError(
                f"{name} holds torch.qint8 weights, which are not supported; quantise the float "
                "model with torchao's quantize_ or convert_pt2e"
            )
    for name, weight in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(weight):
            raise ExportError(f"{name} is lazy, and has no values yet; call the model once first")
        if _overrides_functions(type(weight)):
            raise ExportError(f"{name} has a __torch_function__, which export would ignore")
        if weight.is_meta:
            raise ExportError(f"{name} is on the meta device, so it has no values; load it first")
    for example in graphs.tensors_in(inputs):
        if example.is_meta or example.is_nested or example.layout != torch.strided:
            raise OptionError(
                "an example input is a meta, nested or sparse tensor; give a dense one, or an Input"
            )


def _overrides_functions(kind: type) -> bool:
    """Whether a tensor class has its own `__torch_function__`, and export cannot take it apart."""
    method = inspect.getattr_static(kind, "__torch_function__")
    defaults = [vars(base)["__torch_function__"] for base in (torch.Tensor, nn.Parameter)]
    return method not in defaults and not hasattr(kind, "__tensor_flatten__")


def _naming_keywords(module: nn.Module, examples: Examples) -> nn.Module:
    """Export cannot give dynamic shapes to a forward's `**kwargs`, so declare them by name."""
    declared = list(inspect.signature(module.forward).parameters.values())
    extra = [name for name in examples[1] if name not in {p.name for p in declared}]
    if not extra or not declared or declared[-1].kind != inspect.Parameter.VAR_KEYWORD:
        return module
    named = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra]
    stand_in = copy.copy(module)
    original = stand_in.forward

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    forward.__signature__ = inspect.Signature(declared[:-1] + named)  # type: ignore[attr-defined]
    stand_in.forward = forward
    return stand_in


def _cause(error: Exception) -> str:
    reasons = [line for line in str(error).splitlines()[1:] if line.lstrip().startswith("- ")]
    return "\n".join([first_line(error), *reasons])


def _traced_shape(spec: Input, largest: bool) -> tuple[int, ...]:
    bounds = zip(
        spec.min_shape, spec.max_shape if largest else spec.opt_shape, spec.max_shape, strict=True
    )
    return tuple(size if low == high else max(size, 2) for low, size, high in bounds)


def _example(
    leaf: Any, device: torch.device, largest: bool, shapes: ShapesCollection, kind: Any
) -> Any:
    if isinstance(leaf, torch.Tensor):
        # A new object each time: export would merge two inputs that are given the same tensor.
        return leaf.detach().to(device)
    if not isinstance(leaf, Input):
        return leaf
    tensor = leaf.example_of(_traced_shape(leaf, largest)).to(device)
    setattr(tensor, DRAWN, True)
    shapes[tensor] = {
        dim: kind(min=low, max=max(high, 3) if low < 2 else high)
        for dim, (low, high) in enumerate(zip(leaf.min_shape, leaf.max_shape, strict=True))
        if low != high
    }
    return tensor


def input_specs(program: ExportedProgram, leaves: list[Any]) -> list[InputSpec]:
    nodes = graphs.placeholders(program.graph)
    return [InputSpec.like(x.name, graphs.value(x)) for x in nodes[len(nodes) - len(leaves) :]]


def _restore_lower_bounds(program: ExportedProgram, leaves: list[Any]) -> None:
    """Export raises a minimum of 0 or 1 to 2; put back the bounds that were asked for."""
    for symbol, asked in ranges.requested(input_specs(program, leaves), leaves).items():
        traced = program.range_constraints[symbol]
        bounds = ranges.clamp(asked, traced.lower if traced.lower > 2 else 0, traced.upper)
        program.range_constraints[symbol] = ValueRanges(bounds.min, bounds.max)
