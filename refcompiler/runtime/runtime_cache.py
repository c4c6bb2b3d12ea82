"""Caches the kernels that TensorRT-RTX compiles when it loads an engine, for later engines."""

import functools
from typing import Any

import torch

from refcompiler.conversion.library import Library


class RuntimeCache:
    def __init__(self, stored: Any = None) -> None:
        self._stored = stored
        self._cache: Any = None

    def attach(self, config: Any, library: Library) -> None:
        """Make an engine's runtime config use this cache. The caller holds `library.loading`."""
        if self._cache is None:
            self._cache = library.checked(config.create_runtime_cache(), "create a kernel cache")
            self._lock = library.loading
            if self._stored is not None:
                # TensorRT ignores another GPU's kernels, and crashes on any buffer but `bytes`.
                self._cache.deserialize(bytes(self._stored))
                self._stored = None
        library.checked(config.set_runtime_cache(self._cache), "use a kernel cache")

    def serialize(self) -> Any:
        if self._cache is None:
            return None
        with self._lock:
            return self._cache.serialize()


def runtime_cache_for(device: torch.device, is_dynamic: bool) -> RuntimeCache:
    """One shared cache per device for static shapes, and a new cache for dynamic ones.

    Sharing matters because TensorRT-RTX leaks memory each time it compiles a kernel. But dynamic
    engines also compile during calls, when no lock stops two modules from using the cache at once.
    """
    return RuntimeCache() if is_dynamic else _shared(device)


@functools.cache
def _shared(device: torch.device) -> RuntimeCache:
    return RuntimeCache()
