"""Inductor, PyTorch's default backend."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._inductor import config, list_mode_options, list_options
from torch._inductor.graph import GraphLowering

from refcompiler import torch_compat
from refcompiler.errors import OptionError
from refcompiler.testing.adapters import Compiled, DynamoBackend, Request
from refcompiler.testing.adapters.literals import literal

# Finds fallbacks to ATen in Inductor's generated code. Matmuls and convolutions go through
# `extern_kernels` by design, and so do not match.
_ATEN_CALL = re.compile(r"^ +(?:\w+ = )?(?:torch\.ops\.)?((?:aten|prims)\.[\w.]+)\(", re.MULTILINE)


class Inductor(DynamoBackend):
    reports_fallbacks = True
    registered_name = "inductor"

    def __init__(self) -> None:
        super().__init__("inductor", torch_compat.lookup_backend("inductor"))
        # The suite already runs cases in parallel, so Inductor gets one compile thread.
        self._patches: dict[str, Any] = {"compile_threads": 1}

    def configure(self, options: Mapping[str, Any]) -> None:
        """Accepts `mode` and the names in `torch._inductor.list_options()`."""
        if unknown := set(options).difference(["mode", *list_options()]):
            raise OptionError(f"Inductor has no option {', '.join(sorted(unknown))}")
        self.backend_options, patches = options, dict(options)
        self._patches |= {**list_mode_options(patches.pop("mode", "default")), **patches}
        self.reuses_outputs = bool(self._patches.get("triton.cudagraphs"))

    def script(self, door: str, options: Mapping[str, Any]) -> str:
        return f"return torch.compile(model, options={literal(self._patches)})"

    def compile(self, request: Request) -> Compiled:
        compiled = super().compile(request)
        if not self._patches.get("freezing"):
            return compiled
        # Dynamo reads this setting too. Without it the weights are inputs, and nothing is frozen.
        run = config.patch(freezing=True)(lambda *args, **kwargs: compiled.run(*args, **kwargs))
        run.unmarked = getattr(compiled.run, "unmarked", compiled.run)
        return Compiled(run, compiled.placement)

    def compile_graph(
        self, gm: torch.fx.GraphModule, example_inputs: Sequence[Any], fallbacks: dict[str, str]
    ) -> Callable[..., Any]:
        def read(code: str) -> None:
            fallbacks.update(dict.fromkeys(_ATEN_CALL.findall(code), "calls PyTorch's own kernel"))

        # Inductor calls this hook with its generated code, on cache hits too.
        with mock.patch.object(GraphLowering, "save_output_code", read):
            return self._backend(gm, example_inputs, config_patches=self._patches)
