"""Shows a compiled module's state as buffers, under the names that the model has for them."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from refcompiler.errors import OptionError, warn


class HasBuffers(nn.Module):
    """Assigning to a buffer copies into it, since engines and CUDA graphs know it by address."""

    def add_state(self, path: str, tensor: torch.Tensor) -> None:
        name, _, rest = path.partition(".")
        if rest:
            self._modules.setdefault(name, Submodule()).add_state(rest, tensor)  # type: ignore[union-attr,operator]
        else:
            self._buffers[name] = tensor

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return (pair for pair in super().named_children() if not isinstance(pair[1], Submodule))

    def __setattr__(self, name: str, value: Any) -> None:
        buffer = vars(self).get("_buffers", {}).get(name)
        if name in vars(self):  # the module's own attribute hides a buffer of that name
            vars(self)[name] = value
        elif buffer is None:
            if torch.is_tensor(value):
                warn(f"assigning to {name} changes no result: the model writes to no such buffer")
            super().__setattr__(name, value)
        elif _kind(value) != _kind(buffer):
            raise OptionError(f"the buffer {name} must stay {_kind(buffer)}, not {_kind(value)}")
        else:
            buffer.copy_(value.detach())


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
