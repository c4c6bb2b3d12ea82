"""IREE, through the `refcompiler_iree` backend."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

import torch

from refcompiler.contrib import iree
from refcompiler.testing.adapters import DynamoBackend


class Iree(DynamoBackend):
    reports_fallbacks = True  # a graph is compiled whole, or refused
    registered_name = "refcompiler_iree"
    distribution = "refcompiler"

    def __init__(self) -> None:
        super().__init__("iree", iree.backend)
        self.configure({})

    def configure(self, options: Mapping[str, Any]) -> None:
        one_thread = "--mlir-disable-threading"  # the suite already runs cases in parallel
        self.backend_options = {"flags": [one_thread, *iree.flags_of(options)]}

    def versions(self, device: torch.device) -> dict[str, str]:
        return {"version": importlib.metadata.version("iree-base-compiler")}
