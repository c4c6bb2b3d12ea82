"""A safetensors file that holds one JSON manifest, and blobs named by their SHA-256."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import safetensors
import safetensors.numpy

from refcompiler.errors import StorageError
from refcompiler.files import replacing

VERSION = 2  # it only adds to version 1, so one reader serves both


class Blobs:
    """The byte buffers of one file, each named by its SHA-256."""

    def __init__(self) -> None:
        self.by_name: dict[str, numpy.ndarray[Any, Any]] = {}

    def add(self, content: Any) -> str:
        """Take a buffer of bytes, without a copy, and return its name."""
        array = numpy.frombuffer(content, numpy.uint8)
        self.by_name[name := digest(array)] = array
        return name


def digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def dumps(manifest: Any) -> str:
    return json.dumps(manifest, separators=(",", ":"), allow_nan=False)


def write(
    path: Path,
    kind: str,
    manifest: Any,
    blobs: Blobs,
    mode: int = 0o666,
    check: Callable[[Any], object] = lambda manifest: None,
) -> None:
    """The new file replaces `path` only once its manifest is read back and has passed `check`."""
    try:
        text = dumps(manifest)
        header = {"format": kind, "version": str(VERSION), "manifest": text}
        with replacing(path, mode) as partial:
            metadata = {**header, "sha256": digest(text.encode())}
            safetensors.numpy.save_file(blobs.by_name, partial, metadata)
            with safetensors.safe_open(partial, "numpy") as stored:
                check(json.loads(_manifest(stored.metadata(), kind)))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise StorageError(f"cannot write {path}: {error}") from None


def is_archive(path: Path) -> bool:
    """Whether a file is a zip archive, such as a .pt2. Its suffix is no guide, so this reads it."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def read(path: Path, kind: str) -> tuple[Any, Blobs]:
    """Every checksum is verified before anything is returned."""
    blobs = Blobs()
    try:
        if is_archive(path):  # first, so that a missing file gives the OS's error message
            raise ValueError("it is a zip archive, as torch.save and torch.export.save write")
        with safetensors.safe_open(path, "numpy") as stored:
            text = _manifest(stored.metadata() or {}, kind)
            for name in stored.keys():  # noqa: SIM118
                if blobs.add(stored.get_tensor(name)) != name:
                    raise ValueError("it is damaged: a weight or an engine fails its checksum")
        return json.loads(text), blobs
    except safetensors.SafetensorError as error:
        problem = f"it is cut short, or refcompiler did not write it ({error})"
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise StorageError(f"cannot load {path}: {problem}")


def _manifest(metadata: dict[str, str], kind: str) -> str:
    if metadata.get("format") != kind:
        raise ValueError(f"it is a safetensors file, but not a {kind}")
    version, text = metadata.get("version", ""), metadata.get("manifest", "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {VERSION}; "
            "upgrade refcompiler"
        )
    is_known = version in map(str, range(1, VERSION + 1))
    if not is_known or digest(text.encode()) != metadata.get("sha256"):
        raise ValueError("it is damaged: its manifest fails its checksum")
    return text
