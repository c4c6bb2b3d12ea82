"""Chooses a shard's cases, and records which cases a run set out to run."""

import hashlib
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

import pytest

from refcompiler.testing.results.validation import parse_shard

# The options that decide which cases run, with pytest's name for the value of each.
_SELECTING = {
    "--tier": "tier",
    "-k": "keyword",
    "-m": "markexpr",
    "--op": "op",
    "--deselect": "deselect",
    "--ignore": "ignore",
    "--ignore-glob": "ignore_glob",
    "--last-failed": "lf",
    "--profile": "profile",
    "--training": "training",
    "--all-frontends": "all_frontends",
    "--shard": "shard",
}


class Selection(TypedDict):
    """A plain dict, so that an xdist worker can send it to the controller."""

    ids: list[str]  # the cases of this shard
    digest: str  # equal for the shards of one run, whichever options chose its cases


def is_in_shard(name: str, shard: str) -> bool:
    index, count = parse_shard(shard)
    # Shard by a hash of the name, so that machines agree whatever order they collect in.
    return zlib.crc32(name.encode()) % count == index - 1


def selection_of(ids: list[str], in_other_shards: Iterable[str], all_frontends: bool) -> Selection:
    whole = repr((sorted({*ids, *in_other_shards}), all_frontends))
    return {"ids": ids, "digest": hashlib.sha256(whole.encode()).hexdigest()[:16]}


def selected_by(config: pytest.Config) -> dict[str, list[str]]:
    """The paths, and each selecting option that was given, with its values. A switch has none."""
    given = {"paths": [_portable(argument, config) for argument in config.args]}
    for flag, name in _SELECTING.items():
        if value := config.getoption(name, None):
            given[flag] = [] if value is True else [value] if isinstance(value, str) else [*value]
    return given


def _portable(argument: str, config: pytest.Config) -> str:
    """A path from pytest's root folder, so that it reads the same on another machine."""
    file, colons, case_id = argument.partition("::")
    path = Path(config.invocation_params.dir, file)
    if path.is_relative_to(config.rootpath):
        return path.relative_to(config.rootpath).as_posix() + colons + case_id
    return argument
