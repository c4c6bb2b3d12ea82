"""`Input`: a tensor argument described by its shape range and dtype."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from refcompiler.errors import OptionError

Shape = tuple[int, ...]


class Input:
    """Describes one tensor argument, in place of an example tensor.

    Give `shape` for a fixed shape, or all of `min_shape`, `opt_shape` and `max_shape` for a range.
    Example values are drawn from the half-open interval `tensor_domain`.
    """

    def __init__(
        self,
        shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        name: str = "",
        tensor_domain: tuple[float, float] | None = None,
    ) -> None:
        self.name = name
        self.dtype = dtype
        if not isinstance(dtype, torch.dtype):
            raise self._error(f"dtype must be a torch.dtype, not {dtype!r}")
        bounds: list[Any] = [min_shape, opt_shape, max_shape]
        if shape is not None and bounds == [None] * 3:
            keys = ("min_shape", "opt_shape", "max_shape")
            bounds = [shape.get(key) if isinstance(shape, Mapping) else shape for key in keys]
        elif shape is not None:
            raise self._error("give shape or min_shape, opt_shape and max_shape, not both")
        if any(bound is None for bound in bounds):
            raise self._error("give shape, or all of min_shape, opt_shape and max_shape")
        self.min_shape, self.opt_shape, self.max_shape = map(self._shape, bounds)
        self._check_order()
        self.tensor_domain = self._domain((0, 2) if tensor_domain is None else tensor_domain)

    @property
    def shape(self) -> Shape | dict[str, Shape]:
        """The fixed shape, or the three shapes of a range by name."""
        if self.min_shape == self.max_shape:
            return self.opt_shape
        return {key: getattr(self, key) for key in ("min_shape", "opt_shape", "max_shape")}

    def example_tensor(self, optimization_profile_field: str = "opt_shape") -> torch.Tensor:
        """A CPU tensor of `min_shape`, `opt_shape` or `max_shape`, with values in the domain."""
        if optimization_profile_field not in ("min_shape", "opt_shape", "max_shape"):
            raise self._error(f"{optimization_profile_field!r} is not one of its three shapes")
        shape = getattr(self, optimization_profile_field)
        low, high = self.tensor_domain
        generator = torch.Generator().manual_seed(0)  # leaves the caller's random stream alone
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            low, high = self._integers(low, high)
            return torch.randint(low, high, shape, generator=generator).to(self.dtype)
        values = torch.rand(shape, generator=generator, dtype=torch.float64) * (high - low) + low
        values = values.to(self.dtype)
        if self.dtype.is_complex:
            return values
        # Rounding to half precision can land on or past either end of the interval.
        exact = values.double()
        middle = torch.tensor((low + high) / 2).to(self.dtype)
        return torch.where((exact >= low) & (exact < high), values, middle)

    def __repr__(self) -> str:
        shape = self.shape
        shapes = shape if isinstance(shape, dict) else {"shape": shape}
        fields = {**shapes, "dtype": self.dtype, **({"name": self.name} if self.name else {})}
        return f"Input({', '.join(f'{key}={value!r}' for key, value in fields.items())})"

    def _error(self, problem: str) -> OptionError:
        return OptionError(f"Input {self.name!r}: {problem}" if self.name else f"Input: {problem}")

    def _shape(self, shape: Any) -> Shape:
        try:
            sizes = tuple(map(operator.index, shape))
        except TypeError:
            raise self._error(f"a shape is a sequence of integers, not {shape!r}") from None
        if any(size < 0 for size in sizes):
            raise self._error(f"{sizes} has a negative size; give min, opt and max for a range")
        return sizes

    def _check_order(self) -> None:
        shapes = (self.min_shape, self.opt_shape, self.max_shape)
        if len(set(map(len, shapes))) > 1:
            raise self._error(f"min_shape, opt_shape and max_shape differ in rank: {shapes}")
        for dim, (low, opt, high) in enumerate(zip(*shapes, strict=True)):
            if not low <= opt <= high:
                raise self._error(
                    f"dimension {dim} needs min <= opt <= max, but has {low}, {opt} and {high}"
                )

    def _domain(self, domain: Any) -> tuple[float, float]:
        try:
            low, high = domain
            valid = low < high and math.isfinite(high - low)
        except (TypeError, ValueError):
            valid = False
        if not valid:
            raise self._error(f"tensor_domain must be finite (low, high), low < high: {domain!r}")
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            self._integers(low, high)
        return low, high

    def _integers(self, low: float, high: float) -> tuple[int, int]:
        least, most = 0, 1
        if self.dtype != torch.bool:
            least, most = torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max
        first, end = max(math.ceil(low), least), min(math.ceil(high), most + 1, 2**63 - 1)
        if first >= end:
            raise self._error(f"tensor_domain [{low}, {high}) holds no {self.dtype} value")
        return first, end
