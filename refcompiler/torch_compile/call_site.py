"""What the call stack says about the `torch.compile` call that a graph is running in.

Dynamo hands a backend one graph at a time, and tells it nothing of the model around that graph.
"""

import dataclasses
import inspect
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from refcompiler import torch_compat
from refcompiler.files import PACKAGE

_MACHINERY = (
    torch_compat.DYNAMO_FOLDER + os.sep,
    f"{PACKAGE}{os.sep}",
    nn.modules.module.__file__,
)


@dataclasses.dataclass(frozen=True)
class CallSite:
    modules: list[nn.Module]  # the modules being called, outermost first
    root: nn.Module | None  # the module that was compiled, unless it was a function
    # What `torch.compile` returned, the function that it wraps, and the call's arguments.
    compiled: Callable[..., Any] | None
    wrapped: Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_nested: bool  # whether the graph is in a function called by the compiled one
    is_resumed: bool  # whether the graph comes after a graph break


def current() -> CallSite:
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame and not torch_compat.is_compile_entry(frame):
        frames.append(frame)
        frame = frame.f_back
    if frame is None:
        return CallSite([], None, None, None, (), {}, False, False)
    entry, outer = frame.f_locals, frame.f_back
    while outer and outer.f_code.co_filename.startswith(_MACHINERY) and _module_of(outer) is None:
        outer = outer.f_back
    root = torch_compat.original_module(outer and _module_of(outer))
    modules = [module for module in map(_module_of, reversed(frames)) if module is not None]
    names = [f.f_code.co_name for f in frames if not f.f_code.co_filename.startswith(_MACHINERY)]
    own = [name for name in names if not name.startswith("torch_dynamo_resume_in")]
    return CallSite(
        modules or ([] if root is None else [root]),
        root,
        entry["self"](entry["fn"]),
        entry["fn"] if root is None else root.forward,
        entry["args"],
        entry["kwargs"],
        is_nested=len(own) > 1,
        is_resumed=len(own) < len(names),
    )


def _module_of(frame: FrameType) -> nn.Module | None:
    is_call = frame.f_code is torch_compat.call_module.__code__
    return frame.f_locals["self"] if is_call else None
