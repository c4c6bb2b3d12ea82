"""Shows a compiled module's state as buffers, under the names that the model has for them."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from refcompiler.errors import OptionError, warn
from refcompiler.ir.functional import BufferView


class HasBuffers(nn.Module):
    """Assigning to a buffer gives the module a copy, and leaves the old tensor as it is."""

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[str, tuple[list[torch.Tensor], BufferView]] = {}

    def add_state(self, path: str, state: list[torch.Tensor], view: BufferView) -> None:
        name, _, rest = path.partition(".")
        if rest:
            inner: Any = self._modules.setdefault(name, Submodule())
            inner.add_state(rest, state, view)
        else:
            self._buffers[name], self._places[name] = view.of(state), (state, view)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return (pair for pair in super().named_children() if not isinstance(pair[1], Submodule))

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        if name not in self._places:
            super().register_buffer(name, tensor, persistent)
            return
        state, view = self._places[name]
        old = view.of(state)
        if _kind(tensor) != _kind(old):
            raise OptionError(f"the buffer {name} must stay {_kind(old)}, not {_kind(tensor)}")
        with torch.inference_mode(False), torch.no_grad():
            if view.layout:  # it must go on sharing its memory with other buffers
                old.copy_(tensor)
            elif tensor is not old:  # as it is after `module.count += 1`
                self._buffers[name] = state[view.position] = torch.empty_like(old).copy_(tensor)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):  # the module's own attribute hides a buffer of that name
            vars(self)[name] = value
        elif name in vars(self).get("_places", ()):
            self.register_buffer(name, value)
        else:
            if torch.is_tensor(value):
                warn(f"assigning to {name} changes no result: the model writes to no such buffer")
            super().__setattr__(name, value)


class Submodule(HasBuffers):
    """Stands for one of the model's submodules, so that `compiled.layers[0].cache` works."""

    def __getitem__(self, key: int | str) -> Any:
        return list(self)[key] if isinstance(key, int) and key < 0 else getattr(self, str(key))

    def __iter__(self) -> Iterator[Any]:
        parts = {**self._modules, **self._buffers}
        by_number = sorted(parts, key=lambda name: list(map(int, re.findall(r"\d+", name))))
        return map(parts.get, by_number)


def _kind(value: Any) -> str:
    if not torch.is_tensor(value):
        return f"a {type(value).__name__}"
    return f"{value.dtype} of shape {list(value.shape)}"
