"""Learns which ops each case runs, by running it once in eager."""

import contextlib
import hashlib
import itertools
import json
import random
import unittest
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from filelock import FileLock

from refcompiler.files import PACKAGE, replace_file
from refcompiler.testing.cases import Cases
from refcompiler.testing.gradients import WithGradients
from refcompiler.testing.oracle import dispatch
from refcompiler.testing.oracle.references import DtypeRecorder
from refcompiler.testing.runner import catalog

Job = Mapping[str, str]
Counts = dict[str, int]  # by an op's name, such as "aten.add"

CACHE_NAME = "refcompiler-ops"  # of the folder in pytest's cache
_BATCH = 200  # cases under one lock, so that xdist's workers learn different ones at once


def of_case(job: Job, device: torch.device) -> Counts:
    """The ops that a case calls, such as `conv2d`, and those that they become: `convolution`.

    There are none for a `Contract`, which cannot run without the backend, or a case that skips.
    """
    holder = catalog.holder_of(job)
    if not isinstance(holder, Cases):
        return {}
    with contextlib.suppress(unittest.SkipTest, ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        case = holder.get(job["name"], device)
        module, [(args, kwargs)] = case.build(device), case.calls(device, count=1)
        with torch.no_grad(), dispatch.events() as calls, DtypeRecorder() as recorder:
            (WithGradients(module) if case.training else module)(*args, **kwargs)
        return {**{dispatch.dotted(call.name): 1 for call in calls}, **recorder.counts}
    return {}


def of_built_in_cases(
    jobs: Mapping[str, Job], device: torch.device, cache: Path
) -> dict[str, Counts]:
    """By case id. The folder `cache` keeps them until the suite, the harness or torch changes."""
    batches = [
        ids[start : start + _BATCH]
        for _, group in itertools.groupby(jobs, lambda case_id: jobs[case_id]["module"])
        for ids in [list(group)]
        for start in range(0, len(ids), _BATCH)
    ]
    cache.mkdir(parents=True, exist_ok=True)
    file = cache / f"{_version(device)}.json"
    found: dict[str, Counts] = {}

    def read() -> dict[str, Counts]:
        try:
            return dict(json.loads(file.read_bytes()))
        except (OSError, ValueError):
            return {}

    for batch in random.SystemRandom().sample(batches, len(batches)):
        with FileLock(cache / f"{_digest(batch[0].encode())}.lock"):
            with FileLock(cache / "file.lock"):
                known = read()
            new = {x: of_case(jobs[x], device) for x in batch if not known.get(x)}
            if not new.items() <= known.items():
                with FileLock(cache / "file.lock"):
                    replace_file(file, json.dumps(known := {**read(), **new}).encode())
        found.update((case_id, known[case_id]) for case_id in batch)
    return found


def _version(device: torch.device) -> str:
    folders = catalog.suite_folder(), PACKAGE / "testing"
    files = [x for folder in folders for x in sorted(folder.rglob("*.*"))]
    sources = (x for x in files if x.suffix in (".py", ".txt") and x.parent.name != "expectations")
    return _digest(f"{torch.__version__} {device.type}".encode(), *map(Path.read_bytes, sources))


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
