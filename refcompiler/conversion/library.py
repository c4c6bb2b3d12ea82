"""Chooses between the `tensorrt` and `tensorrt_rtx` packages, and hides their differences."""

import collections
import contextlib
import functools
import importlib
import logging
import os
import re
import threading
from typing import Any

import torch
from packaging.version import Version

from refcompiler.conversion.workarounds import table
from refcompiler.errors import (
    OptionError,
    OutOfMemoryError,
    RefCompilerError,
    TensorRTError,
    first_line,
    warn,
)

logger = logging.getLogger(__name__)

INSTALL = "pip install 'tensorrt-rtx>=1.6,<1.7'"
CHOICE = "REFCOMPILER_TENSORRT"  # the environment variable that names the package for GPUs
OLDEST_STANDARD = "10.11"  # the first with `create_runtime_config`
_PACKAGES = ("tensorrt", "tensorrt_rtx")

INT4 = torch.bits4x2  # two signed values in each byte
_DTYPES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.bool: "BOOL",
    # Only constants, inputs, outputs, and quantize and dequantize layers take these.
    torch.int8: "INT8",
    torch.float8_e4m3fn: "FP8",
    INT4: "INT4",
}


class _TooOldError(ImportError):
    """The `tensorrt` package is installed, but lacks functions that we call."""


class Library:
    """One loaded TensorRT package."""

    def __init__(self, package: str) -> None:
        self.trt: Any = _import(package)
        self.is_rtx = package == "tensorrt_rtx"
        self.name = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {self.trt.__version__}"
        self.has_stable_topk = self.is_rtx  # as measured; the standard library promises no order
        self.workarounds = table.needed_by(package, self.trt.__version__)
        self.dtypes = {ours: getattr(self.trt.DataType, name) for ours, name in _DTYPES.items()}
        self.torch_dtypes = {theirs: ours for ours, theirs in self.dtypes.items()}
        self._errors: collections.deque[tuple[int, str]] = collections.deque(maxlen=64)
        self.loading = threading.RLock()  # held while an engine loads
        # Held during a build. Standard TensorRT times kernels on the GPU, so it builds one at once.
        self.building = contextlib.nullcontext() if self.is_rtx else threading.Lock()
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

    def errors(self) -> list[str]:
        """The errors that TensorRT has logged on this thread."""
        return [text for thread, text in self._errors.copy() if thread == threading.get_ident()]

    def take_errors(self) -> list[str]:
        """Remove and return this thread's errors, without repeats."""
        own = self.errors()
        for text in own:
            with contextlib.suppress(ValueError):
                self._errors.remove((threading.get_ident(), text))
        return list(dict.fromkeys(own))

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


def _import(package: str) -> Any:
    trt = importlib.import_module(package)
    if package == "tensorrt":
        if hasattr(trt, "IRuntimeCache"):  # Torch-TensorRT installs such an alias
            raise ImportError("`tensorrt` is only an alias of `tensorrt_rtx` in this process")
        version = getattr(trt, "__version__", None)
        if version is None:  # any folder of that name on the path can be imported
            raise ImportError(f"{trt} is not TensorRT")
        if Version(version) < Version(OLDEST_STANDARD):
            raise _TooOldError(f"TensorRT {version} is older than {OLDEST_STANDARD}")
    return trt


@functools.cache
def load(gpu: bool) -> Library:
    """Load TensorRT: on a GPU the user's choice, or else the standard library if it is usable.

    Only TensorRT-RTX builds without a GPU.
    """
    chosen = os.environ.get(CHOICE, "").replace("-", "_")
    if chosen and chosen not in _PACKAGES:
        raise OptionError(f"{CHOICE} must be {' or '.join(_PACKAGES)}, not {os.environ[CHOICE]!r}")
    packages = ("tensorrt_rtx",) if not gpu else (chosen,) if chosen else _PACKAGES
    problems: list[Exception] = []
    for package in packages:
        try:
            library = _load(package)
        except (ImportError, OSError) as error:
            problems.append(error)
            continue
        if problems and isinstance(problems[0], _TooOldError):
            warn(f"{problems[0]}, so {library.name} is used. {CHOICE}={package} silences this")
        return library
    reasons = "; ".join(str(x) if isinstance(x, _TooOldError) else first_line(x) for x in problems)
    remedy = f"On Linux or Windows, install it with: {INSTALL}"
    if packages == ("tensorrt",):
        remedy = f"Unset {CHOICE}, or run: pip install 'tensorrt>={OLDEST_STANDARD}'"
    raise TensorRTError(f"TensorRT is not available ({reasons}). {remedy}")


_load = functools.cache(Library)
