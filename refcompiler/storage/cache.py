"""The engine cache: one file per partitioned graph, named by a hash of all that affects it."""

import contextlib
import functools
import logging
import os
import stat
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from refcompiler.conversion import converters
from refcompiler.errors import LimitError, StorageError, warn
from refcompiler.files import PACKAGE, SCRATCH_PREFIX
from refcompiler.ir import graphs, symbols
from refcompiler.options.settings import BUILD_OPTIONS, Settings
from refcompiler.partitioning import SupportSummary
from refcompiler.runtime import assembly
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.runtime.segment import Built
from refcompiler.storage import container, engines
from refcompiler.storage.graph_writer import GraphWriter
from refcompiler.support import registry

logger = logging.getLogger(__name__)

_KIND = "refcompiler cache entry"


class Entry:
    """One graph's file in the cache. A failure only warns, and the engines are then built."""

    def __init__(
        self,
        body: GraphModule,
        summary: SupportSummary,
        profiles: symbols.Profiles,
        settings: Settings,
    ) -> None:
        self._settings = settings
        self._path: Path | None = None
        if summary.segments and (settings.cache_built_engines or settings.reuse_cached_engines):
            try:
                self._key = _key(body, summary, profiles, settings)
                self._path = _private_folder(settings.engine_cache_dir) / f"{self._key}.engines"
            except (OSError, ValueError, LimitError, StorageError) as error:
                warn(f"the engine cache is not used: {error}")

    def read(self) -> tuple[RuntimeCache, dict[str, Built]] | None:
        if not (self._path and self._settings.reuse_cached_engines and self._path.exists()):
            return None
        try:
            manifest, blobs = container.read(self._path, _KIND)
            if manifest["key"] != self._key:
                raise StorageError(f"{self._path} is another graph's")
        except StorageError as error:
            if self._path.exists():  # or else another process has just evicted it
                warn(f"a cached engine is built again: {error}")
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)  # it is now the last to be evicted
        logger.debug("reusing %s", self._path)
        return engines.decode(manifest, blobs)

    def write(self, body: GraphModule) -> None:
        if not (self._path and self._settings.cache_built_engines):
            return
        blobs, limit = container.Blobs(), self._settings.engine_cache_size
        manifest = {"key": self._key, **engines.encode(body, blobs)}
        if (size := sum(blob.nbytes for blob in blobs.by_name.values())) > limit:
            warn(f"engines of {size:,} bytes are not cached: engine_cache_size is {limit:,}")
            return
        try:
            container.write(self._path, _KIND, manifest, blobs, mode=0o600)
            _evict(self._path.parent, limit)
        except (StorageError, OSError) as error:
            warn(f"the engines are not cached: {error}")


def _key(
    body: GraphModule, summary: SupportSummary, profiles: symbols.Profiles, settings: Settings
) -> str:
    device = settings.device
    assert device is not None
    # Export numbers its symbols by where they came from, so equal models get equal names.
    facts: dict[str, Any] = {
        "profiles": [sorted((str(s), bounds) for s, bounds in x.items()) for x in profiles],
        "settings": [getattr(settings, name) for name in BUILD_OPTIONS],
        "versions": [_own_source(), engines.library_name(device), torch.version.cuda],
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }
    for call in assembly.segment_calls(body, summary):
        name, graph = str(call.target), call.meta[graphs.ATTRIBUTE].graph
        for node in graph.nodes:
            convert = getattr(registry.CONVERTERS.get(node.target), "convert", None)
            home = getattr(getattr(convert, "func", convert), "__module__", None) or ""
            if convert is not None and not home.startswith(converters.__name__):
                raise ValueError(f"it could not tell when your converter for {node.target} changes")
        facts[name] = GraphWriter(device, container.Blobs()).graph(graph, with_examples=True)
        calls = [node for node in graph.nodes if node.op == "call_function"]
        facts[f"{name} layers"] = list(map(graphs.origin_name, calls))
    return container.digest(container.dumps([facts, torch.__version__]).encode())


@functools.cache
def _own_source() -> str:
    """A hash of the whole package, so that any edit to it invalidates the cache."""
    files = sorted(PACKAGE.rglob("*.py"))
    return container.digest(b"".join(path.read_bytes() for path in files))


def _private_folder(root: Path | None) -> Path:
    """Create a subfolder that only this user can access, so eviction touches no other files."""
    root = root or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    user = os.getuid() if hasattr(os, "getuid") else None
    folder = root / f"refcompiler-engines-{user or 0}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    is_private = found.st_uid == user and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077
    if user is not None and not is_private:
        raise PermissionError(f"{folder} is a link, or other users can reach into it")
    return folder


def _evict(folder: Path, limit: int) -> None:
    """Delete least recently used files until the rest fit `limit`."""
    files = []
    for path in folder.iterdir():
        if path.name.startswith(SCRATCH_PREFIX):  # another process is writing an entry
            continue
        with contextlib.suppress(FileNotFoundError):  # other processes evict too
            found = path.stat()
            files.append((found.st_mtime, found.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > limit:
            path.unlink(missing_ok=True)
