"""`torch.compile(backend="refcompiler_iree")`: FX graph, torch-mlir's importer, IREE."""

import functools
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from refcompiler import torch_compat
from refcompiler.contrib.functional_graph import Kernel, compile_with
from refcompiler.errors import OptionError, RefCompilerError, UnsupportedError, first_line, warn
from refcompiler.torch_compat import OpOverload, core_aten_decompositions, get_decompositions

try:
    from iree import compiler, runtime
    from iree.compiler.extras.fx_importer import FxImporter
except ImportError as error:
    raise ImportError(
        f"refcompiler_iree needs IREE: pip install iree-base-compiler iree-base-runtime ({error})"
    ) from error

aten = torch.ops.aten

_TARGETS = {
    "cpu": (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=host",
    ),
    # IREE 3.14 cannot compile for sm_90. Newer GPUs take the PTX of sm_80.
    "cuda": ("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"),
}
# By default IREE computes float64 in float32, and links with no math library that has it.
_FOR_FLOAT64 = ("--iree-input-demote-f64-to-f32=false", "--iree-llvmcpu-link-embedded=false")
_DRIVERS = {"cpu": "local-task", "cuda": "cuda"}
_ELEMENTS = {
    torch.bool: "BOOL_8",
    torch.uint8: "UINT_8",
    torch.int8: "INT_8",
    torch.int16: "INT_16",
    torch.int32: "INT_32",
    torch.int64: "INT_64",
    torch.float16: "FLOAT_16",
    torch.bfloat16: "BFLOAT_16",
    torch.float32: "FLOAT_32",
    torch.float64: "FLOAT_64",
}
_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_REFUSALS = [
    re.compile(pattern)
    for pattern in (
        r'"torch\.operator"\(.*name = "torch\.([^"]+)"',
        r"error: (unimplemented.*)",
        r"failed to legalize operation '([^']+)'",
    )
]


class IreeError(RefCompilerError):
    """IREE failed to compile a graph."""


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The one option, `flags`, holds more arguments for `iree-compile`."""
    if mode is not None:
        warn(f"torch.compile's mode={mode!r} configures Inductor; it has no effect on IREE")
    build = functools.partial(_build, flags=flags_of(options or {}))
    return compile_with(build, gm, example_inputs, _decompositions())


def flags_of(options: Mapping[str, Any]) -> list[str]:
    if unknown := set(options) - {"flags"}:
        raise OptionError(f"refcompiler_iree has only the option 'flags', not {sorted(unknown)}")
    flags = options.get("flags", [])
    flags = flags.split() if isinstance(flags, str) else flags
    if not (isinstance(flags, Sequence) and all(isinstance(flag, str) for flag in flags)):
        raise OptionError(f"bad value {flags!r} for flags: expected a string or a list of strings")
    return list(flags)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """Down to Core ATen, and further for the core ops that torch-mlir does not lower."""
    unlowered: list[Any] = [aten._native_batch_norm_legit_no_training, aten.squeeze.dims]
    unlowered += [aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional]
    unlowered += [aten.native_group_norm, aten.upsample_bilinear2d, aten.upsample_nearest2d]
    return {**core_aten_decompositions(), **get_decompositions(unlowered)}


def _build(graph: GraphModule, flags: Sequence[str]) -> Kernel:
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    outputs = [node.meta["val"] for node in graph.graph.output_node().all_input_nodes]
    if dtypes := {x.dtype for x in (*inputs, *outputs)}.difference(_ELEMENTS):
        raise UnsupportedError(f"refcompiler_iree cannot pass tensors of {dtypes.pop()}")
    device = max((x.device for x in (*inputs, *outputs)), key=lambda each: each.type != "cpu")
    if device.type not in _TARGETS:
        raise UnsupportedError(f"refcompiler_iree runs on the CPU and CUDA, not on {device}")
    values = [node.meta.get("val") for node in graph.graph.nodes]
    if any(getattr(value, "dtype", None) == torch.float64 for value in values):
        flags = [*_FOR_FLOAT64, *flags]
    binary = _compile(graph, [*_TARGETS[device.type], *flags])
    return _Program(binary, device, [(x.dtype, x.device) for x in outputs])


def _compile(graph: GraphModule, flags: Sequence[str]) -> bytes:
    importer, source = FxImporter(), io.BytesIO()
    try:
        with torch_compat.unset_fake_temporarily():  # the importer reads the constants' data
            importer.import_graph_module(graph)
    except NotImplementedError as error:
        raise UnsupportedError(f"torch-mlir cannot import it: {first_line(error)}") from error
    importer.module.operation.write_bytecode(source)
    try:
        return compiler.compile_str(source.getvalue(), input_type="torch", extra_args=flags)
    except compiler.CompilerToolError as error:
        for refusal in _REFUSALS:
            if found := refusal.search(str(error)):
                # For some ops IREE names only a constant that the op reads.
                what = _ops_in(graph) if "constant." in found[1] else found[1]
                raise UnsupportedError(f"IREE cannot lower this: {what}") from error
        cause = re.search("error: .*", str(error)) or re.search("Error code: .*", str(error))
        raise IreeError(f"iree-compile failed: {cause[0] if cause else ''}\n{error}") from None


def _ops_in(graph: GraphModule) -> str:
    ops = {node.target for node in graph.graph.nodes}
    names = sorted({str(op.overloadpacket) for op in ops if isinstance(op, OpOverload)})
    return f"one of {', '.join(names)}" if len(names) > 1 else "".join(names)


@functools.cache
def _hal_device(device: torch.device) -> Any:
    driver = runtime.get_driver(_DRIVERS[device.type])
    return driver.create_device(driver.query_available_devices()[device.index or 0]["device_id"])


class _Program:
    """A compiled module. Tensors reach it, and come back, through copies in host memory."""

    def __init__(
        self,
        binary: bytes,
        device: torch.device,
        outputs: Sequence[tuple[torch.dtype, torch.device]],
    ) -> None:
        self._device, self._outputs = _hal_device(device), outputs
        instance = runtime.VmInstance()
        module = runtime.VmModule.copy_buffer(instance, binary)
        hal = runtime.create_hal_module(instance, self._device)
        self._context = runtime.VmContext(instance, [hal, module])
        self._main = module.lookup_function("main")

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        arguments = runtime.VmVariantList(len(tensors))
        results = runtime.VmVariantList(len(self._outputs))
        for tensor in tensors:
            arguments.push_ref(self._send(tensor))
        self._context.invoke(self._main, arguments, results)
        return [
            self._fetch(results.get_as_object(index, runtime.HalBufferView), dtype).to(device)
            for index, (dtype, device) in enumerate(self._outputs)
        ]

    # NumPy has no bfloat16, so every dtype crosses as the integer of its width.
    def _send(self, tensor: torch.Tensor) -> Any:
        return self._device.allocator.allocate_buffer_copy(
            memory_type=runtime.MemoryType.DEVICE_LOCAL,
            allowed_usage=runtime.BufferUsage.DEFAULT,
            device=self._device,
            buffer=tensor.cpu().view(_SAME_WIDTH[tensor.itemsize]).numpy(),
            element_type=getattr(runtime.HalElementType, _ELEMENTS[tensor.dtype]),
        )

    def _fetch(self, view: Any, dtype: torch.dtype) -> torch.Tensor:
        if 0 in view.shape:
            return torch.empty(view.shape, dtype=dtype)
        element = getattr(runtime.HalElementType, _ELEMENTS[_SAME_WIDTH[dtype.itemsize]])
        bits = runtime.HalBufferView(view.get_buffer(), view.shape, element)
        return torch.from_numpy(runtime.DeviceArray(self._device, bits).to_host().copy()).view(
            dtype
        )
