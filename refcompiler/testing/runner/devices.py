"""Chooses the device of a run, and the one that its references are made on."""

import contextlib
import functools
import unittest
from collections.abc import Iterator
from unittest import mock

import torch
from torch import nn

from refcompiler.errors import OptionError
from refcompiler.testing.adapters import Adapter
from refcompiler.testing.oracle.references import moved

CPU = torch.device("cpu")


def choose(name: str | None, adapter: Adapter, worker: int) -> torch.device:
    """Unless `name` has an index, xdist's workers share out the devices of its type."""
    if name is None:
        preferred = sorted(adapter.devices, key=lambda kind: kind == "cpu")
        name = next(filter(_count, preferred), preferred[0])
    try:
        device = torch.device(name)
    except RuntimeError:
        raise OptionError(f"--device {name}: expected a device such as cpu or cuda:0") from None
    # An adapter that names no devices of its own, such as a plain function, may be tried on any.
    if device.type not in adapter.devices and adapter.devices is not Adapter.devices:
        raise OptionError(f"--device {name}: {adapter.name} runs on {', '.join(adapter.devices)}")
    if device.type == "cpu":
        return CPU
    if (device.index or 0) >= (count := _count(device.type)):
        noun = "GPUs" if device.type == "cuda" else f"{device.type} devices"
        raise OptionError(f"--device {name}: PyTorch sees {count} {noun}")
    return torch.device(device.type, worker % count if device.index is None else device.index)


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    return module.device_count() if hasattr(module, "device_count") else 0  # type: ignore[union-attr]


def of_references(adapter: Adapter, device: torch.device) -> torch.device:
    """Where eager runs. The CPU has every kernel and float64, which a new device may lack."""
    on_cpu = device.type != "cuda" if adapter.cpu_references is None else adapter.cpu_references
    return CPU if on_cpu else device


@contextlib.contextmanager
def without_foreign_autocast(adapter: Adapter, device: torch.device) -> Iterator[None]:
    """Skip the case if its reference, made in this block, uses another device's `torch.autocast`.

    Each device has its own lists of ops to cast. CUDA's `log` gives float32, unlike the CPU's.
    """
    if of_references(adapter, device) == device:
        yield
        return
    with mock.patch("torch.set_autocast_enabled", wraps=torch.set_autocast_enabled) as switch:
        yield
    if any(call.args[-1] for call in switch.call_args_list):
        raise unittest.SkipTest(f"the CPU's autocast is no reference for that of {device.type}")


def move_weights(module: nn.Module, device: torch.device) -> None:
    """Like `module.to(device)`, but weights that view each other still do, as in the references."""
    named: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    named.update(module.named_buffers(remove_duplicate=False))
    copies = moved({id(x): x.detach() for x in named.values()}, device)
    for name, x in named.items():
        copy = copies[id(x)]
        if isinstance(x, nn.Parameter):
            # `Parameter(copy)` would make a second object. A device that is written in Python may
            # keep a tensor's memory on the first.
            copy.requires_grad_(x.requires_grad).__class__ = nn.Parameter
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, copy)


@functools.cache
def has_eager_kernels(device: torch.device) -> bool:
    try:
        torch.randn(2, device=device).add(1)
    except NotImplementedError:
        return False
    return True
