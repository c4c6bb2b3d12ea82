"""Serialises a module's engines and runtime cache, for both the engine cache and saved files."""

from typing import Any

import torch
from torch.fx import GraphModule

from refcompiler.conversion import library
from refcompiler.conversion.translate import Bindings, InputBinding, OutputBinding
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.runtime.segment import Built, segments_of
from refcompiler.storage import values
from refcompiler.storage.container import Blobs
from refcompiler.storage.values import typed


def library_name(device: torch.device) -> str:
    return library.load(device.type == "cuda").name


def encode(body: GraphModule, blobs: Blobs) -> dict[str, Any]:
    plans, runtime_cache = {}, None
    for name, segment in segments_of(body).items():
        bindings, plan = segment.built()
        plans[name] = {
            "inputs": [values.encode(vars(each)) for each in bindings.inputs],
            "outputs": [values.encode(vars(each)) for each in bindings.outputs],
            "is_dynamic": bindings.is_dynamic,
            "has_counts": bindings.has_counts,
            "blob": blobs.add(plan),
        }
        runtime_cache = segment.engine.runtime_cache if isinstance(segment.engine, Engine) else None
    compiled = runtime_cache and runtime_cache.serialize()
    return {"plans": plans, "kernels": None if compiled is None else blobs.add(compiled)}


def decode(record: dict[str, Any], blobs: Blobs) -> tuple[RuntimeCache, dict[str, Built]]:
    stored = {}
    for name, plan in record["plans"].items():
        bindings = Bindings(
            [InputBinding(**values.decode(each)) for each in plan["inputs"]],
            [OutputBinding(**values.decode(each)) for each in plan["outputs"]],
            typed(plan["is_dynamic"], bool),
            typed(plan.get("has_counts", False), bool),
        )
        stored[name] = Built(bindings, blobs.by_name[plan["blob"]])
    runtime_cache = record["kernels"]
    return RuntimeCache(None if runtime_cache is None else blobs.by_name[runtime_cache]), stored
