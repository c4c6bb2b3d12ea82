"""Every private name of PyTorch that refcompiler uses.

PyTorch may rename or remove any of these in a new release. The rest of the package reaches them
through this module, so that an upgrade has one file to mend. tests/test_torch_compat.py checks
that each name exists, and that no other module uses one.
"""

import contextlib
import operator
import os
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import _decomp, _dynamo, _meta_registrations, _prims
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import (
    eval_frame,
    lookup_backend,
    mark_dynamic,
    maybe_mark_dynamic,
    register_backend,
    symbolic_convert,
)
from torch._dynamo.source import LocalSource
from torch._meta_registrations import pooling_output_shape
from torch._ops import OperatorBase, OpOverload, OpOverloadPacket
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import _config as experimental_config
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy import functions as sympy_functions
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges

# The names that are imported only for other modules to use.
__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensorMode",
    "LocalSource",
    "OpOverload",
    "OpOverloadPacket",
    "OperatorBase",
    "PythonPrinter",
    "PythonReferenceAnalysis",
    "TorchDispatchMode",
    "ValueRanges",
    "core_aten_decompositions",
    "decomposition_table",
    "dispatch_functionalize",
    "enable_python_dispatcher",
    "get_decompositions",
    "lookup_backend",
    "make_contiguous_strides_for",
    "mark_dynamic",
    "maybe_mark_dynamic",
    "pooling_output_shape",
    "pytree",
    "register_backend",
    "sympy_functions",
    "sympy_interp",
    "unset_fake_temporarily",
]

_C: Any = torch._C

# Tensors and ops

addmm_activation: Callable[..., torch.Tensor] = torch._addmm_activation
is_alias: Callable[[torch.Tensor, torch.Tensor], bool] = _C._is_alias_of
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
storage_address: Callable[[torch.Tensor], int] = _C._data_address  # asks for no write access
is_copy_on_write: Callable[[torch.Tensor], bool] = _C._is_cow_tensor
# Its result is dropped at once. The storage then has one owner, so a write copies nothing.
mark_copy_on_write = torch._lazy_clone
data_attribute = _C._autograd._get_data_attr  # how a Dynamo graph reads `x.data`
# Whether a tensor is of a subclass that can name the plain tensors inside it.
is_wrapper_subclass: Callable[[Any], bool] = _python_dispatch.is_traceable_wrapper_subclass
schema: Callable[[Any], Any] = operator.attrgetter("_schema")  # of an `OpOverload`


compile_lock = _dynamo.convert_frame.compile_lock  # Dynamo holds it while it compiles
outside_dispatch_modes = _python_dispatch._disable_current_modes


def make_fx(function: Callable[..., Any], *args: Any, **options: Any) -> GraphModule:
    """Trace a function, and say that this is a compiler at work, as Dynamo does.

    Otherwise a `torch.compile`d function that another thread calls meanwhile raises an error.
    """
    with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
        return proxy_tensor.make_fx(function, **options)(*args)


def is_compile_error(error: BaseException) -> bool:
    """Whether Dynamo raised this while it traced, or while its backend compiled."""
    return isinstance(error, _dynamo.exc.TorchDynamoException)


def is_transformed(x: Any) -> bool:
    """Whether this is one of the wrappers that stand for a tensor inside `vmap` or `grad`."""
    return isinstance(x, torch.Tensor) and _C._functorch.is_functorch_wrapped_tensor(x)


def is_transforming() -> bool:
    """Whether the caller is inside `vmap`, `grad` or forward-mode differentiation."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself defines the op in terms of other ops."""
    return bool(op._can_decompose())


def quantized_decomposed_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The Python function behind one of PT2E's ops, which tracing does not enter by itself."""
    from torch.ao.quantization.fx import _decomposed

    return getattr(_decomposed, op.overloadpacket.__name__, None)


def decomposing_composites() -> Any:
    """A context in which a dispatch mode sees `mm` for `matmul`, even inside a higher-order op."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False)


def has_kernel(op: OpOverload, dispatch_key: str | None = None) -> bool:
    """Whether the dispatcher has a kernel for the op, under this key or under any."""
    if dispatch_key is None:
        return _C._dispatch_has_kernel(op.name())
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), dispatch_key)


def ops_that_write_lists() -> Iterator[tuple[OpOverload, list[int]]]:
    """Each ATen op that writes to a positional list of tensors, and the places of such lists."""
    for declared in _C._jit_get_all_schemas():
        places = [
            place
            for place, x in enumerate(declared.arguments)
            if x.is_write and not x.kwarg_only and str(x.type) == "List[Tensor]"
        ]
        namespace, _, name = declared.name.partition("::")
        if places and namespace == "aten":
            op = getattr(getattr(torch.ops.aten, name), declared.overload_name or "default")
            if has_kernel(op):  # TorchScript's list methods have none
                yield op, places


def unwrap_custom_op(op: Any) -> Any:
    """The overload behind a `torch.library.custom_op` function. Anything else is returned as is."""
    return getattr(op, "_opoverload", op)


def post_autograd_decompositions() -> dict[Any, Any]:
    """The Core ATen decompositions, without those of composite ops."""
    return _decomp._core_aten_decompositions_post_autograd()


def primitives_as_aten() -> dict[Any, Any]:
    """For each op of `torch.ops.prims`, a function that computes it with ATen ops."""
    return {op: op.impl_aten for op in vars(_prims).values() if hasattr(op, "impl_aten")}


# Modules, graphs and pytrees

call_module = torch.nn.Module._call_impl  # runs a module's hooks and its `forward`
# Traced graphs switch grad mode and autocast by calling these.
set_grad_enabled = _C._set_grad_enabled
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast


def rename_child(module: torch.nn.Module, old: str, new: str) -> None:
    """Rename a submodule, and keep its place in `children()`."""
    module._modules = {new if key == old else key: part for key, part in module._modules.items()}


def tables_of(module: torch.nn.Module) -> tuple[list[dict[str, Any]], list[Any]]:
    """The dicts that hold a module's parameters, buffers and children; and its forward hooks."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [module._parameters, module._buffers, module._modules], hooks


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Run real ops in the middle of a trace, without recording them."""
    with _C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def export_ignores_assignments() -> Iterator[None]:
    """Switch off export's handling of `self.buffer = x`, which misses those of submodules."""
    from torch.export import _trace  # slow to import

    with mock.patch.object(_trace, "register_buffer_assignment_hook"):
        yield


def is_transform(target: Any) -> bool:
    """Whether a graph's call is part of `vmap`, `grad` or the like, and so is no op of its own."""
    home = getattr(target, "__module__", None) or ""
    name = getattr(target, "__name__", "")
    return (
        home.startswith(("torch._functorch.", "torch._C._functorch"))
        or name.endswith("_dual_level")
        or target is torch.autograd.grad
    )


def codegen_of(graph: Graph) -> Any:
    """What writes a graph's `forward`. For `ep.module()` it also knows how calls are nested."""
    return graph._codegen


def input_nesting(module: GraphModule) -> pytree.TreeSpec | None:
    """How the arguments of `ep.module()` are nested; None for any other module."""
    return getattr(module, "_in_spec", None)


def pytree_children(container: Any) -> list[Any]:
    return pytree.SUPPORTED_NODES[pytree._get_node_type(container)].flatten_fn(container)[0]


# Symbolic sizes


@contextlib.contextmanager
def size_oblivious() -> Iterator[None]:
    """Have PyTorch trace the general form of an op where it can, and so add fewer guards."""
    config: Any = experimental_config
    kernels, op = fake_impls.op_implementations_dict, torch.ops.aten.slice.Tensor
    # A slice keeps its guards. Without them its size may be unknown until the graph runs.
    guarded = {op: config.patch(backed_size_oblivious=False)(kernels[op])}
    with (
        config.patch(backed_size_oblivious=True),
        mock.patch.dict(kernels, guarded),
    ):
        yield


assume: Callable[[Any], None] = torch._check  # records that a condition on symbolic sizes holds


def only_relays(frame: FrameType) -> bool:
    """Whether a frame compares sizes for its caller, as for `if size % 2` or export's `max`."""
    name, is_exports = (
        frame.f_code.co_name,
        frame.f_code.co_filename.endswith("non_strict_utils.py"),
    )
    return name == "__bool__" or (is_exports and name in ("_tensor_min_max", "<lambda>"))


def bound_from_above(size: torch.SymInt, most: int) -> None:
    """Record an upper bound for a size that is one symbol. Unlike `assume`, it asserts nothing."""
    size.node.shape_env.constrain_symbol_range(size.node.expr, 0, most)


def original_expression(size: torch.SymInt) -> Any:
    """A size's SymPy expression, before any symbol in it was replaced by an equal one."""
    return size.node._expr


@contextlib.contextmanager
def on_new_guard(shape_env: ShapeEnv, hook: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `hook(condition, its value)` just before each guard is recorded. It may raise."""
    outer, was_quiet = shape_env._check_frozen, shape_env.log.disabled

    def check(condition: Any, value: Any) -> None:
        if not shape_env._suppress_guards_tls():
            hook(condition, value)

    shape_env._check_frozen = check  # type: ignore[method-assign,assignment]
    shape_env.log.disabled = True  # it would log the hook's exception as a warning
    try:
        yield
    finally:
        shape_env._check_frozen = outer  # type: ignore[method-assign]
        shape_env.log.disabled = was_quiet


def unguarded_pooling() -> Any:
    """While tracing, compute a pooled size with no branch, and so with no guard on the input's."""

    def pooled(size: Any, taps: int, left: int, right: int, step: int, gap: int, ceil: bool) -> Any:
        spare = right - gap * (taps - 1) - 1
        # `ceil_mode` adds a partial window, unless it would start in the padding at the end.
        return (size + left + (torch.sym_min(spare + step - 1, -1) if ceil else spare)) // step + 1

    return mock.patch.object(_meta_registrations, "pooling_output_shape_pad_lr", pooled)


def positive_divisors() -> Any:
    """While tracing, write `a // -2` as `-a // 2`.

    PyTorch simplifies `a // b // c` to `a // (b * c)`, which holds only if `c` is positive.
    """
    divide = torch.SymInt.__floordiv__

    def divided(size: Any, divisor: Any) -> Any:
        is_negative = isinstance(divisor, int | torch.SymInt) and statically_known_true(divisor < 0)
        return divide(-size, -divisor) if is_negative else divide(size, divisor)

    return mock.patch.object(torch.SymInt, "__floordiv__", divided)


@contextlib.contextmanager
def wrapping_python_kernels(op: OpOverload, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace each of the op's Python kernels, which tracing uses, with `wrap(kernel)`."""
    kernels = dict(op.py_kernels)
    op.py_kernels.update({key: wrap(kernel) for key, kernel in kernels.items()})
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()


# Dynamo

DYNAMO_FOLDER = os.path.dirname(eval_frame.__file__)
CompileWrapper = torch._TorchCompileWrapper  # holds the options that `torch.compile` was given
dynamo_config = _dynamo.config
dynamo_counters = _dynamo.utils.counters


def aot_autograd(**compilers: Any) -> Callable[..., Any]:
    """A `torch.compile` backend that passes functional ATen graphs to `fw_compiler`."""
    from torch._dynamo.backends.common import aot_autograd  # slow to import, and seldom needed

    return aot_autograd(**compilers)


def is_compile_entry(frame: FrameType) -> bool:
    """Whether a stack frame is that of the function which `torch.compile` returned."""
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename == eval_frame.__file__


def original_module(compiled: Any) -> torch.nn.Module | None:
    """The module that `torch.compile` wrapped; None if `compiled` is no such wrapper."""
    return getattr(compiled, "_orig_mod", None)


def is_static_input(placeholder: Node) -> bool:
    """Whether Dynamo expects the same tensor on every call, as it does for a module's buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_module_attribute(placeholder: Node) -> bool:
    """Whether Dynamo found an argument of its graph in an `nn.Module`."""
    return "NN_MODULE" in placeholder.meta["grapharg"].source.guard_source.name


def frame_changes_existing_objects() -> bool:
    """Whether the frame that Dynamo is compiling stores anything in an object made before it."""
    frame = getattr(symbolic_convert.tls, "current_tx", None)
    changed = frame.output.side_effects._get_modified_vars() if frame else []
    kinds = _dynamo.variables.base
    existing = kinds.AttributeMutationExisting | kinds.ValueMutationExisting
    return any(isinstance(variable.mutation_type, existing) for variable in changed)


# CUDA. The public functions cost as much as a kernel launch, which a small model feels.
# A CPU build of torch lacks some of these, and never calls them.

current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
clear_cublas_workspaces: Any = getattr(_C, "_cuda_clearCublasWorkspaces", None)
empty_strided_cuda = _C._dynamo.guards._empty_strided_cuda  # (shape, strides, dtype)
spin_gpu = torch.cuda._sleep  # keeps the GPU busy for a number of clock cycles
