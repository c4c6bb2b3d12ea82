"""Keeps the kernels that TensorRT-RTX compiles as it loads an engine, so later ones need not."""

import functools
from typing import Any

import torch

from refcompiler.conversion.library import Library


class RuntimeCache:
    def __init__(self, stored: Any = None) -> None:
        self._stored = stored
        self._cache: Any = None

    def attach(self, config: Any, library: Library) -> None:
        """Call it under `library.loading`."""
        if self._cache is None:
            self._cache = library.checked(config.create_runtime_cache(), "create a kernel cache")
            self._lock = library.loading
            if self._stored is not None:
                # It ignores another GPU's kernels, and crashes on any buffer that is not `bytes`.
                self._cache.deserialize(bytes(self._stored))
                self._stored = None
        library.checked(config.set_runtime_cache(self._cache), "use a kernel cache")

    def serialize(self) -> Any:
        if self._cache is None:
            return None
        with self._lock:
            return self._cache.serialize()


def runtime_cache_for(device: torch.device, is_dynamic: bool) -> RuntimeCache:
    """Engines of fixed shape share theirs, since TensorRT-RTX leaks memory with each compilation.

    Dynamic ones compile during calls too, where no lock of ours keeps two modules apart.
    """
    return RuntimeCache() if is_dynamic else _shared(device)


@functools.cache
def _shared(device: torch.device) -> RuntimeCache:
    return RuntimeCache()
