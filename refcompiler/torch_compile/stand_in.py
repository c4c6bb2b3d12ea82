"""Lets a model's own methods, such as `generate`, call its compiled `forward`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn


def stand_in(
    model: nn.Module,
    forward: Callable[..., Any],
    compile_part: Callable[[nn.Module], Any],
    bases: tuple[type, ...] = (),
    members: Mapping[str, Any] | None = None,
) -> Any:
    """The model under a subclass of its own class. The two share one `__dict__`."""
    kind = type(model)
    own: dict[str, Any] = dict.fromkeys(["forward", "__call__"], staticmethod(forward))
    # These two are transformers' own. With a static cache on a GPU, the first would have Inductor
    # compile each step in our place. `generate` calls the encoder without going through `forward`.
    if hasattr(kind, "get_compiled_call"):
        own["get_compiled_call"] = lambda *_, **__: forward
    if get_encoder := getattr(model, "get_encoder", None):
        compiled = functools.cache(compile_part)
        own["get_encoder"] = lambda _, *args, **kwargs: compiled(get_encoder(*args, **kwargs))
    own.update(members or {}, __module__=kind.__module__)
    twin: Any = object.__new__(type(kind.__name__, (*bases, kind), own))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin
