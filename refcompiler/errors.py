"""The errors and the warning that refcompiler raises on purpose."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator

import torch

from refcompiler.files import PACKAGE


class RefCompilerError(Exception):
    """Base of every error that refcompiler raises on purpose."""


class OptionError(RefCompilerError, ValueError):
    """An option or an `Input` is unknown or has a bad value."""


class InputError(RefCompilerError, ValueError):
    """The arguments of a call do not fit the compiled module."""


class ExportError(RefCompilerError):
    """The model could not be captured as a graph."""


class UnsupportedError(RefCompilerError):
    """Part of the model cannot be compiled, and may not run in PyTorch instead."""


class TensorRTError(RefCompilerError, RuntimeError):
    """TensorRT could not build, load or run a segment."""


class StorageError(RefCompilerError):
    """A module cannot be saved, or a file cannot be loaded."""


class LimitError(RefCompilerError, ValueError):
    """A graph, a nesting or a size exceeds a limit in options/limits.py."""


class OutOfMemoryError(RefCompilerError, torch.OutOfMemoryError):
    """The GPU has too little free memory. Handlers of PyTorch's error catch this one too."""


class RefCompilerWarning(UserWarning):
    """Category of every warning that refcompiler issues."""


_LIBRARIES = (f"{PACKAGE}{os.sep}", os.path.dirname(torch.__file__) + os.sep, contextlib.__file__)


def warn(message: str) -> None:
    """Issue a warning, attributed to the nearest caller outside refcompiler and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RefCompilerWarning, stacklevel=level)


def first_line(error: BaseException) -> str:
    """Summarise an exception whose message may run to pages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


@contextlib.contextmanager
def boundary(action: str) -> Iterator[None]:
    """Around each way into the compiler: whatever goes wrong comes out as a `RefCompilerError`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise out_of_memory(action, error) from None
    except (RefCompilerError, Warning):  # the caller's filter may turn a warning into an error
        raise
    except Exception as error:
        raise RefCompilerError(f"{first_line(error)} (while {action})") from error


def out_of_memory(action: str, error: BaseException) -> OutOfMemoryError:
    if isinstance(error, OutOfMemoryError):
        return error
    return OutOfMemoryError(f"the GPU ran out of memory while {action}: {error}")
