"""Chooses a shard's cases, and records which cases a run set out to run."""

import hashlib
import zlib
from collections.abc import Iterable
from typing import TypedDict

from refcompiler.testing.results.merging import parse_shard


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
