"""Draws samples from PyTorch's OpInfo database, and names them by their content."""

import dataclasses
import functools
import hashlib
import random
import re
import unittest
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy
import torch

from refcompiler.errors import first_line
from refcompiler.torch_compat import FakeTensorMode, is_alias, pytree

DTYPES = {
    name: getattr(torch, name)
    for name in ("float32", "float16", "bfloat16", "int32", "int64", "bool")
}
_NAME_LENGTH = 44


@dataclasses.dataclass(frozen=True)
class Sample:
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in self.leaves if isinstance(x, torch.Tensor)]

    @property
    def described(self) -> str:
        return _describe(self, torch.float32)

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Sample":
        """A copy with each tensor changed."""
        return Sample(
            self.op, *pytree.tree_map_only(torch.Tensor, change, (self.args, self.kwargs))
        )

    def with_leaf(self, place: int, value: Any) -> "Sample":
        """A copy with one of its `leaves` replaced."""
        leaves, structure = pytree.tree_flatten((self.args, self.kwargs))
        leaves[place] = value
        return Sample(self.op, *pytree.tree_unflatten(leaves, structure))

    def as_function(
        self, device: torch.device, copying: bool = False
    ) -> tuple[Callable[..., Any], list[torch.Tensor]]:
        """Returns a traceable function that takes only the sample's tensors, and those tensors."""
        tensors: dict[str, torch.Tensor] = {}
        scope: dict[str, Any] = {"op": self.op}

        def spell(value: Any) -> str:
            if type(value) in (list, tuple):
                items = "".join(f"{spell(item)}," for item in value)
                return f"[{items}]" if type(value) is list else f"({items})"
            name = f"x{len(tensors) + len(scope)}"
            if isinstance(value, torch.Tensor):
                tensors[name] = value.detach()
                return f"{name}.clone()" if copying else name
            is_device = isinstance(value, str | torch.device) and str(value) == "cpu"
            if is_device and tensors:  # the references may run on another device than the backend
                return f"{next(iter(tensors))}.device"
            scope[name] = device if is_device else value
            return name

        # Written out as source, since Dynamo is slow to trace code that rebuilds the arguments.
        given = [*map(spell, self.args), *(f"{k}={spell(v)}" for k, v in self.kwargs.items())]
        function = eval(f"lambda {', '.join(tensors)}: op({', '.join(given)})", scope)
        return function, list(tensors.values())

    def runnable(
        self, device: torch.device, may_alias: bool = False
    ) -> tuple[Callable[..., Any], list[torch.Tensor]]:
        """Like `as_function`. Skips a sample that has no eager result to compare with."""
        function, tensors = self.as_function(device)
        given = [x.to(device, copy=True) for x in tensors]
        try:
            results = [x for x in pytree.tree_leaves(function(*given)) if torch.is_tensor(x)]
        except Exception as error:
            raise unittest.SkipTest(f"eager fails on {device.type}: {first_line(error)}") from None
        # If the op returns a view, clone its inputs first, or a backend has nothing to compute.
        is_view = any(is_alias(x, y) for x in given for y in results)
        return self.as_function(device, copying=is_view and not may_alias)

    def is_comparable(self) -> bool:
        """Whether the results are real, dense, non-random tensors with data-independent shapes."""
        function, tensors = self.as_function(torch.device("cpu"))
        before = torch.get_rng_state()
        try:
            results = pytree.tree_leaves(function(*(x.clone() for x in tensors)))
            with FakeTensorMode(allow_fallback_kernels=False) as mode:
                function(*map(mode.from_tensor, tensors))
        except Exception:
            return False
        return (
            torch.equal(before, torch.get_rng_state())
            and any(map(torch.is_tensor, results))
            and all(
                x.layout == torch.strided and not x.is_complex()
                for x in (*tensors, *filter(torch.is_tensor, results))
            )
        )


@functools.cache
def database() -> dict[str, Any]:
    """The OpInfos by name. Importing them takes seconds, so pytest collection avoids this."""
    # The import would freeze the `torch.backends` flags for every later case.
    with mock.patch.object(torch.backends, "disable_global_flags"), torch.random.fork_rng([]):
        from torch.testing._internal import common_methods_invocations as source
    # Some entries seed the generator around their op, which no tracer can follow.
    source.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {info.full_name.replace("torch.", ""): info for info in source.op_db}


@functools.lru_cache(maxsize=256)
def samples(op_name: str, dtype_name: str) -> dict[str, Sample]:
    """An op's samples by name. They are drawn on the CPU, so every device gets the same ones."""
    info, dtype = database().get(op_name), DTYPES[dtype_name]
    found: dict[str, Sample] = {}
    if info is None or dtype not in info.supported_dtypes("cpu"):
        return found
    # Draw with two seeds, and write "any" for the parts of a name that differ. Those parts are
    # random, and could change with the torch version.
    for sample, twin in zip(_draw(info, dtype, 0), _draw(info, dtype, 1), strict=False):
        words = [re.split(r"([,+=])", _describe(each, dtype)) for each in (sample, twin)]
        name = "".join(a if a == b else "any" for a, b in zip(*words, strict=False))
        short = f"{name[: _NAME_LENGTH - 9]}-{digest(name)}"
        found.setdefault(name if len(name) <= _NAME_LENGTH else short, sample)
    return found


def _draw(info: Any, dtype: torch.dtype, seed: int) -> list[Sample]:
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed)
        drawn = info.sample_inputs_func(info, "cpu", dtype, False)
        return [Sample(info.op, (each.input, *each.args), each.kwargs) for each in drawn]


def _describe(sample: Sample, dtype: torch.dtype) -> str:
    """A name made of the tensors' shapes and the other arguments, such as `5x5,dim=1`."""

    def describe(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            shape = "x".join(map(str, value.shape)) + "x" * (value.dim() == 1) or "0d"
            return shape if value.dtype == dtype else f"{shape}.{describe(value.dtype)}"
        if isinstance(value, list | tuple):
            return "+".join(map(describe, value)) + "+" * (len(value) < 2)
        if isinstance(value, float):
            return repr(float(f"{value:.4g}"))
        if value is dtype:
            return "same"
        text = type(value).__name__ if callable(value) else str(value).removeprefix("torch.")
        return re.sub(r"[^\w.-]+", "_", text.replace("torch.", ""), flags=re.ASCII)

    keywords = [f"{key}={describe(value)}" for key, value in sorted(sample.kwargs.items())]
    return ",".join([*map(describe, sample.args), *keywords])


def priority(name: str, salt: str) -> tuple[bool, bool, str]:
    """Sorts samples at random, but puts empty, 0-dim and huge ones last."""
    is_trivial = bool(re.search(r"^0d|\b0x|x0\b|x0x", name))
    is_huge = bool(re.search(r"(\d\dx){4}", name))
    return is_trivial, is_huge, digest(f"{salt}/{name}")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
