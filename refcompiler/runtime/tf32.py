"""Keeps TF32 out of the ops that `disable_tf32` leaves to PyTorch."""

import threading
from typing import Any

import torch


class _FullPrecision:
    """Turns TF32 off in PyTorch's own kernels for as long as any thread is inside."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._saved: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        backends: Any = torch.backends
        with self._lock:
            self._users += 1
            if self._users == 1:
                switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
                self._saved = [
                    (s, s.fp32_precision) for s in switches if s.fp32_precision == "tf32"
                ]
                for switch, _ in self._saved:
                    switch.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for switch, precision in self._saved:
                    switch.fp32_precision = precision


full_precision = _FullPrecision()
