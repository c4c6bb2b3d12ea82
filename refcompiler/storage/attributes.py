"""The model's `config` and `dtype`, which a compiled module passes on, as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from refcompiler.errors import first_line, warn
from refcompiler.storage import values


class Config(dict[str, Any]):
    """A stored `config`, which answers to keys and to attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the stored config has no {name!r}")
        return self[name]


def encode(attributes: Mapping[str, Any]) -> dict[str, Any]:
    record = {}
    if isinstance(attributes.get("dtype"), torch.dtype):
        record["dtype"] = values.encode(attributes["dtype"])
    if (config := attributes.get("config")) is not None:
        try:
            record["config"] = json.dumps(config, default=_fields)
        except (TypeError, ValueError, RecursionError) as error:
            warn(f"the model's config is not saved, since it is not JSON: {first_line(error)}")
    return record


def _fields(x: Any) -> Any:
    if isinstance(x, torch.dtype):
        return str(x)
    return x.to_dict() if hasattr(x, "to_dict") else vars(x)


def decode(record: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {}
    if "dtype" in record:
        attributes["dtype"] = values.typed(values.decode(record["dtype"]), torch.dtype)
    if "config" in record:
        attributes["config"] = json.loads(record["config"], object_hook=Config)
    return attributes
