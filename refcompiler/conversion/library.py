"""Chooses between the `tensorrt` and `tensorrt_rtx` packages, and hides their differences."""

import collections
import contextlib
import functools
import importlib
import logging
import re
import threading
from typing import Any

import torch

from refcompiler.conversion.workarounds import table
from refcompiler.errors import OutOfMemoryError, RefCompilerError, TensorRTError, first_line

logger = logging.getLogger(__name__)

INSTALL = "pip install 'tensorrt-rtx>=1.6,<1.7'"

_DTYPES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.bool: "BOOL",
}


class Library:
    """One loaded TensorRT package."""

    def __init__(self, package: str) -> None:
        self.trt: Any = importlib.import_module(package)
        self.is_rtx = package == "tensorrt_rtx"
        self.name = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {self.trt.__version__}"
        self.workarounds = table.needed_by(package, self.trt.__version__)
        self.dtypes = {ours: getattr(self.trt.DataType, name) for ours, name in _DTYPES.items()}
        self.torch_dtypes = {theirs: ours for ours, theirs in self.dtypes.items()}
        self._errors: collections.deque[tuple[int, str]] = collections.deque(maxlen=64)
        self.loading = threading.RLock()  # held while an engine loads
        errors, severities = self._errors, self.trt.ILogger.Severity

        class Logger(self.trt.ILogger):  # type: ignore[misc,name-defined]
            def log(self, severity: Any, message: str) -> None:
                logger.debug("%s", message)
                if severity in (severities.ERROR, severities.INTERNAL_ERROR):
                    errors.append((threading.get_ident(), message))

        self._logger = Logger()

    def new_builder(self) -> Any:
        builder = self.checked(self.trt.Builder(self._logger), "create a builder")
        self._last_builder = builder  # TensorRT unloads its kernels when no builder is alive
        return builder

    @functools.cached_property
    def runtime(self) -> Any:
        return self.checked(self.trt.Runtime(self._logger), "create a runtime")

    def take_errors(self) -> list[str]:
        """Remove and return the errors that TensorRT has logged on this thread."""
        own = [entry for entry in self._errors.copy() if entry[0] == threading.get_ident()]
        for entry in own:
            with contextlib.suppress(ValueError):
                self._errors.remove(entry)
        return list(dict.fromkeys(message for _, message in own))

    def checked(self, result: Any, action: str) -> Any:
        """Return `result`, or raise the logged error if it is None or False, TensorRT's failure."""
        if result is None or result is False:
            raise self.failure(action)
        return result

    def failure(self, action: str) -> RefCompilerError:
        """The exception for a failed action, with the reasons that TensorRT logged."""
        # If this thread logged nothing, the error may be from one of TensorRT's own threads.
        messages = self.take_errors() or [message for _, message in self._errors.copy()][-1:]
        if not torch.cuda.is_available():
            # Without a GPU, every build also logs that it found no driver.
            messages = [
                message for message in messages if "CUDA" not in message.upper()
            ] or messages
        text = f"{self.name} could not {action}: {'; '.join(messages) or 'no reason logged'}"
        if re.search(r"out ?of ?memory|allocation failed", text, re.IGNORECASE):
            return OutOfMemoryError(f"the GPU ran out of memory: {text}")
        return TensorRTError(text)


@functools.cache
def load(gpu: bool) -> Library:
    """Load TensorRT, preferring the full library on a GPU. Only TensorRT-RTX builds without one."""
    packages = ("tensorrt", "tensorrt_rtx") if gpu else ("tensorrt_rtx",)
    problems = []
    for package in packages:
        try:
            return _load(package)
        except (ImportError, OSError) as error:
            problems.append(first_line(error))
    raise TensorRTError(
        f"TensorRT is not available ({'; '.join(problems)}). "
        f"On Linux or Windows, install it with: {INSTALL}"
    )


_load = functools.cache(Library)
