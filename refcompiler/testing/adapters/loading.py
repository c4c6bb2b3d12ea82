"""Finds the adapter that `--backend` names."""

import importlib.metadata
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch

from refcompiler import torch_compat
from refcompiler.errors import OptionError, RefCompilerError, first_line
from refcompiler.testing.adapters.base import Adapter
from refcompiler.testing.adapters.dynamo import DynamoBackend

ENTRY_POINTS = "refcompiler.adapters"
_EXTRAS = {
    "executorch": "executorch:ExecuTorch",
    "inductor": "inductor:Inductor",
    "iree": "iree:Iree",
    "onnxruntime": "onnxruntime:OnnxRuntime",
    "openvino": "openvino:OpenVino",
    "torch_tensorrt": "torch_tensorrt:TorchTensorRT",
    "tvm": "tvm:Tvm",
}
_BUILT_IN = {
    "eager": "refcompiler.testing.adapters:Eager",
    "refcompiler": "refcompiler.testing.adapters.own:RefCompiler",
    **{name: f"refcompiler.testing.adapters.{path}" for name, path in _EXTRAS.items()},
}


def load(name: str, options: Mapping[str, Any] | None = None) -> Adapter:
    """Load by adapter name, registered `torch.compile` backend name, or `module:attribute`."""
    try:
        adapter = _as_adapter(name, _find(name))
        if options:
            adapter.configure(options)
    except RefCompilerError:
        raise
    except Exception as error:
        is_missing = name in _EXTRAS and isinstance(error, ImportError)
        extra = name.replace("_", "-")
        hint = f"; install the extra: pip install 'refcompiler[{extra}]'" * is_missing
        raise OptionError(f"cannot load the backend {name!r}: {first_line(error)}{hint}") from error
    return adapter


def _find(name: str) -> Any:
    if ":" in name or name in _BUILT_IN:
        return pkgutil.resolve_name(_BUILT_IN.get(name, name))
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS)
    if name in installed.names:
        return installed[name].load()
    registered = torch.compiler.list_backends(exclude_tags=())
    if name not in registered:
        known = ", ".join(sorted({*_BUILT_IN, *installed.names, *registered}))
        raise OptionError(f"unknown backend {name!r}; give module:attribute, or one of: {known}")
    return torch_compat.lookup_backend(name)


def _as_adapter(name: str, found: Any) -> Adapter:
    if isinstance(found, type) and issubclass(found, Adapter):
        found = found()
    if isinstance(found, Adapter):
        found.name = getattr(found, "name", name)
        return found
    if not callable(found):
        raise OptionError(
            f"the backend {name!r} is a {type(found).__name__}, which is not callable"
        )
    return DynamoBackend(name, found)
