"""`Input`: a tensor argument described by its shape range and dtype."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from refcompiler.errors import OptionError

Shape = tuple[int, ...]

_BOUNDS = ("min_shape", "opt_shape", "max_shape")
# The memory formats, with the rank that each needs.
_RANKS = {torch.contiguous_format: None, torch.channels_last: 4, torch.channels_last_3d: 5}


class Input:
    """Describes one tensor argument, in place of an example tensor.

    Give `shape` for a fixed shape, or all of `min_shape`, `opt_shape` and `max_shape` for a range.
    Example values are drawn from the half-open interval `tensor_domain`, unless `torch_tensor`
    gives them, and are laid out in the memory format `format`. `shared_dims` names dynamic
    dimensions, as in `{0: "batch"}`: those with the same name have the same size in every call.
    `profiles` gives several ranges, each a dict of the three shapes, and stands for their hull.
    """

    def __init__(
        self,
        shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        name: str = "",
        tensor_domain: tuple[float, float] | None = None,
        format: torch.memory_format = torch.contiguous_format,
        torch_tensor: torch.Tensor | None = None,
        shared_dims: Mapping[int, str] | None = None,
        profiles: Sequence[Mapping[str, Sequence[int]]] | None = None,
    ) -> None:
        self.name = name
        if dtype is None:
            dtype = torch_tensor.dtype if torch.is_tensor(torch_tensor) else torch.float32
        self.dtype = dtype
        if not isinstance(dtype, torch.dtype):
            raise self._error(f"dtype must be a torch.dtype, not {dtype!r}")
        bounds: list[Any] = [min_shape, opt_shape, max_shape]
        self.profiles = None if profiles is None else self._profiles(profiles)
        if self.profiles:
            if shape is not None or bounds != [None] * 3:
                raise self._error("give profiles or shapes, not both")
            lows, usual, highs = ([each[key] for each in self.profiles] for key in _BOUNDS)
            sizes = [zip(*shapes, strict=True) for shapes in (lows, highs)]
            bounds = [[*map(min, sizes[0])], usual[0], [*map(max, sizes[1])]]
        elif shape is not None and bounds == [None] * 3:
            bounds = [shape.get(key) if isinstance(shape, Mapping) else shape for key in _BOUNDS]
        elif shape is not None:
            raise self._error("give shape or min_shape, opt_shape and max_shape, not both")
        if any(bound is None for bound in bounds):
            raise self._error("give shape, or all of min_shape, opt_shape and max_shape")
        self.min_shape, self.opt_shape, self.max_shape = map(self._shape, bounds)
        self._check_order(self.min_shape, self.opt_shape, self.max_shape)
        self.tensor_domain = self._domain((0, 2) if tensor_domain is None else tensor_domain)
        self.format = self._format(format)
        self.shared_dims = self._shared_dims({} if shared_dims is None else shared_dims)
        self.torch_tensor = torch_tensor

    @classmethod
    def from_tensor(cls, t: torch.Tensor, disable_memory_format_check: bool = False) -> "Input":
        """An `Input` with a tensor's shape, dtype, memory format and values."""
        if not isinstance(t, torch.Tensor):
            raise OptionError(f"Input.from_tensor takes a tensor, not {type(t).__name__}")
        formats = [] if disable_memory_format_check else _RANKS
        found = (format for format in formats if t.is_contiguous(memory_format=format))
        return cls(t.shape, format=next(found, torch.contiguous_format), torch_tensor=t)

    @classmethod
    def from_tensors(
        cls, ts: Sequence[torch.Tensor], disable_memory_format_check: bool = False
    ) -> list["Input"]:
        return [cls.from_tensor(t, disable_memory_format_check) for t in ts]

    @property
    def torch_tensor(self) -> Any:
        """The tensor that was given, or else an example."""
        return self.example_tensor() if self.given_tensor is None else self.given_tensor

    @torch_tensor.setter
    def torch_tensor(self, tensor: Any) -> None:
        if tensor is not None and not isinstance(tensor, torch.Tensor):
            raise self._error(f"torch_tensor must be a tensor, not {type(tensor).__name__}")
        if tensor is not None:
            bounds = zip(self.min_shape, tensor.shape, self.max_shape, strict=False)
            fits = tensor.dim() == len(self.min_shape) and all(a <= b <= c for a, b, c in bounds)
            if not fits or tensor.dtype != self.dtype:
                raise self._error(
                    f"torch_tensor is {tensor.dtype} of shape {tuple(tensor.shape)}, "
                    f"which does not fit {self.dtype} of shape {self.shape}"
                )
        self.given_tensor: torch.Tensor | None = tensor

    @property
    def shape(self) -> Shape | dict[str, Shape]:
        """The fixed shape, or the three shapes of a range by name."""
        if self.min_shape == self.max_shape:
            return self.opt_shape
        return {key: getattr(self, key) for key in _BOUNDS}

    def bounds(self, profile: int) -> list[Shape]:
        """The min, opt and max shape in one profile. A plain range is the same in all."""
        return [self.profiles[profile][k] if self.profiles else getattr(self, k) for k in _BOUNDS]

    def example_tensor(self, optimization_profile_field: str = "opt_shape") -> torch.Tensor:
        """A CPU tensor of `min_shape`, `opt_shape` or `max_shape`, in the memory format."""
        if optimization_profile_field not in _BOUNDS:
            raise self._error(f"{optimization_profile_field!r} is not one of its three shapes")
        return self.example_of(getattr(self, optimization_profile_field))

    def example_of(self, shape: Shape) -> torch.Tensor:
        """A new CPU tensor of any shape. `torch_tensor` is cut or repeated to fit."""
        given = self.given_tensor
        if given is None or given.is_meta or not given.numel():
            values = self._draw(shape)
        else:
            values = given.detach().cpu()
            for dim, size in enumerate(shape):
                values = values.index_select(dim, torch.arange(size) % given.shape[dim])
        return values.clone(memory_format=self.format)

    def _draw(self, shape: Shape) -> torch.Tensor:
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
        shapes: Any = shape if isinstance(shape, dict) else {"shape": shape}
        shapes = {"profiles": self.profiles} if self.profiles else shapes
        format = self.format if _RANKS[self.format] else None
        optional = {"name": self.name, "format": format, "shared_dims": self.shared_dims}
        fields = {**shapes, "dtype": self.dtype, **{key: x for key, x in optional.items() if x}}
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

    def _profiles(self, given: Any) -> list[dict[str, Shape]]:
        if not (isinstance(given, list | tuple) and given) or not all(
            isinstance(each, Mapping) and each.keys() == set(_BOUNDS) for each in given
        ):
            raise self._error(f"profiles must be a list of dicts, each with the keys {_BOUNDS}")
        profiles = [{key: self._shape(each[key]) for key in _BOUNDS} for each in given]
        for each in profiles:
            self._check_order(*each.values())
        if len({len(each["opt_shape"]) for each in profiles}) > 1:
            raise self._error(f"the profiles differ in rank: {profiles}")
        return profiles

    def _check_order(self, *shapes: Shape) -> None:
        if len(set(map(len, shapes))) > 1:
            raise self._error(f"min_shape, opt_shape and max_shape differ in rank: {shapes}")
        for dim, (low, opt, high) in enumerate(zip(*shapes, strict=True)):
            if not low <= opt <= high:
                raise self._error(
                    f"dimension {dim} needs min <= opt <= max, but has {low}, {opt} and {high}"
                )

    def _format(self, format: Any) -> torch.memory_format:
        if not isinstance(format, torch.memory_format) or format not in _RANKS:
            raise self._error(f"format must be one of {list(_RANKS)}, not {format!r}")
        if _RANKS[format] not in (None, len(self.opt_shape)):
            raise self._error(f"{format} needs {_RANKS[format]} dimensions, not {self.opt_shape}")
        return format

    def _shared_dims(self, given: Any) -> dict[int, str]:
        rank, names = len(self.opt_shape), dict[int, str]()
        if not isinstance(given, Mapping):
            raise self._error(f"shared_dims must be a dict such as {{0: 'batch'}}, not {given!r}")
        for dim, name in given.items():
            if type(dim) is not int or not -rank <= dim < rank:
                raise self._error(f"shared_dims names dimension {dim!r}, but the rank is {rank}")
            if not isinstance(name, str) or not name:
                raise self._error(f"shared_dims must give dimension {dim} a name, not {name!r}")
            if self.min_shape[dim] == self.max_shape[dim]:
                raise self._error(f"shared_dims names dimension {dim}, whose size is fixed")
            if names.setdefault(dim % rank, name) != name:
                raise self._error(f"shared_dims gives dimension {dim % rank} two names")
        return names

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
