"""`save` and `load`."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from refcompiler import pipeline
from refcompiler.errors import (
    OptionError,
    RefCompilerError,
    StorageError,
    TensorRTError,
    first_line,
    out_of_memory,
    warn,
)
from refcompiler.export import exported, tracing
from refcompiler.options.settings import Settings
from refcompiler.runtime import assembly
from refcompiler.runtime.module import CompiledModule
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.storage import attributes, container, engines, manifest

_KIND = "refcompiler module"
_TORCH_TENSORRT_ONLY = ("output_format", "retrace", "dynamic_shapes", "pickle_protocol")


def save(
    compiled: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    file_path: str | os.PathLike[str] | None = None,
    extra_files: Mapping[str, str | bytes] | None = None,
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Write a compiled module to one file, which holds its graph, weights and engines.

    `extra_files` are named texts or bytes to keep in it too. `file_path`, another name for `path`,
    and the inputs are Torch-TensorRT's. Inputs are only checked against the module.
    """
    module = exported_module(compiled, "save")
    for name in options:
        if name not in _TORCH_TENSORRT_ONLY:
            raise OptionError(f"save has no option {name!r}")
        warn(f"refcompiler has one file format, so Torch-TensorRT's {name} has no effect")
    if (examples := tracing.gather_examples(inputs, arg_inputs, kwarg_inputs)) is not None:
        assert module.convention.call is not None
        exported.check_examples(
            module.convention.signature, module.convention.call.flatten(*examples)
        )
    target, blobs = _path(path, file_path), container.Blobs()
    content, *others = [_encode(each, blobs) for each in module.variants()]
    content["variants"] = others
    content["attributes"] = attributes.encode(vars(module))
    content["extra_files"] = _encode_files(extra_files, blobs)

    def check(written: Any) -> None:
        """Run `load`'s own reader, so that the two cannot disagree. It takes no GPU memory."""
        cpu = torch.device("cpu")
        with _saving("the module cannot be saved, as it would not load"), pipeline.plain_torch(cpu):
            for each in (written, *written["variants"]):
                manifest.decode(each, blobs, cpu, trusted=None)
                engines.decode(each["engines"], blobs)

    container.write(target, _KIND, content, blobs, check=check)


def _encode(module: CompiledModule, blobs: container.Blobs) -> dict[str, Any]:
    with _saving("the module cannot be saved"):
        content = manifest.encode(module, blobs)
    content["engines"] = engines.encode(module.body, blobs)
    content["library"] = engines.library_name(module.device) if module.summary.segments else None
    return content


def _encode_files(files: Any, blobs: container.Blobs) -> dict[str, Any]:
    files = {} if files is None else files
    if not isinstance(files, Mapping) or not all(
        isinstance(name, str) and isinstance(x, str | bytes) for name, x in files.items()
    ):
        raise OptionError("extra_files must map names to text or bytes")
    return {name: x if isinstance(x, str) else {"blob": blobs.add(x)} for name, x in files.items()}


@contextlib.contextmanager
def _saving(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ValueError | RefCompilerError) else first_line(error)
        raise StorageError(f"{problem}: {cause}") from error


def load(
    path: str | os.PathLike[str] | None = None,
    extra_files: dict[str, Any] | None = None,
    *,
    file_path: str | os.PathLike[str] | None = None,
    device: Any = None,
    trusted_ops: Collection[str] = (),
) -> CompiledModule:
    """Read what `save` wrote. It unpickles nothing, and imports nothing.

    Args:
        extra_files: a dict that receives what `save` was given under that name.
        file_path: another name for `path`.
        device: where to run; by default the current GPU, or with none the CPU.
        trusted_ops: the custom ops that the file may call, as "mylib" or "mylib.myop".
    """
    target = tracing.choose_device([], []) if device is None else Settings.parse("device", device)
    trusted = [trusted_ops] if isinstance(trusted_ops, str) else trusted_ops
    if not isinstance(trusted, Collection) or not all(isinstance(name, str) for name in trusted):
        raise OptionError(f"trusted_ops must be names, such as ['mylib'], not {trusted_ops!r}")
    if not isinstance(extra_files, dict | None):
        raise OptionError(f"extra_files must be a dict to fill, not {type(extra_files).__name__}")
    content, blobs = container.read(source := _path(path, file_path), _KIND)
    try:
        with pipeline.plain_torch(target):
            names = [name.replace("::", ".") for name in trusted]
            records = content, *content.get("variants", ())
            module, *others = [_restore(each, blobs, target, names) for each in records]
            module.hold(others)
        vars(module).update(attributes.decode(content.get("attributes", {})))
        if extra_files is not None:
            for name, x in content.get("extra_files", {}).items():
                extra_files[name] = x if isinstance(x, str) else blobs.by_name[x["blob"]].tobytes()
        return module
    except torch.OutOfMemoryError as error:
        raise out_of_memory(f"loading {source}", error) from None
    except TensorRTError:
        raise
    except RefCompilerError as error:
        raise StorageError(f"cannot load {source}: {error}") from None
    except Warning:  # a warning that the caller's filter turned into an error
        raise
    except Exception as error:  # the checksums matched, so the file was written wrongly
        problem = f"it is malformed ({first_line(error)})"
        raise StorageError(f"cannot load {source}: {problem}") from error


def _restore(
    content: Any, blobs: container.Blobs, device: torch.device, trusted: Collection[str]
) -> CompiledModule:
    parts = manifest.decode(content, blobs, device, trusted)
    for name in dict.fromkeys(parts.missing_classes):
        warn(f"the class {name} is not imported, so a named tuple takes its place")
    runtime_cache, stored = engines.decode(content["engines"], blobs)
    if parts.summary.segments and content["library"] != (here := engines.library_name(device)):
        warn(f"the engines were built by {content['library']}, so {here} builds them again")
        runtime_cache, stored = RuntimeCache(), {}
    profiles, settings = parts.convention.signature.engine_profiles, parts.settings
    summary = assembly.build_segments(
        parts.body, parts.summary, profiles, settings, runtime_cache, stored
    )
    assembly.prepare_for_pytorch(parts.body)
    return CompiledModule(parts.convention, parts.body, summary, parts.precisions, settings)


def exported_module(compiled: Any, action: str) -> CompiledModule:
    """Return `compiled`, or raise unless it came from the export frontend and is no dry run."""
    if not isinstance(compiled, CompiledModule) or compiled.convention.call is None:
        raise OptionError(
            f"{action} takes what refcompiler.compile returns on the export path, not "
            f"{type(compiled).__name__}; torch.compile's graphs cannot stand without the model"
        )
    if compiled.settings.dryrun:
        raise OptionError(f"{action} needs engines, and a dry run built none")
    return compiled


def _path(path: Any, file_path: Any) -> Path:
    if path is not None and file_path is not None:
        raise OptionError("path and file_path are two names for one argument: give only one")
    path = file_path if path is None else path
    if not isinstance(path, str | bytes | os.PathLike) or not Path(os.fsdecode(path)).name:
        raise OptionError(f"expected a file's path, not {path!r}")
    return Path(os.fsdecode(path))
