"""A case is data: a model, its inputs, compile options, and what must hold."""

import dataclasses
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from refcompiler.testing.requirements import TITLES
from refcompiler.testing.unplugged import NeedsPlugin
from refcompiler.torch_compat import pytree

CASE_ID = re.compile(r"[\w./+=,-]+")
TIERS = ("quick", "standard", "full")


class Dynamic(NamedTuple):
    """A dimension that the backend must take at any size in a range, having compiled once."""

    min: int
    opt: int
    max: int


class Guarded(Dynamic):
    """A dynamic dimension that ops guard on. Dynamo rejects a fixed range, and may recompile."""


class Branching(Guarded):
    """A dynamic dimension that the model may branch on. Any frontend may compile for each path."""


@dataclasses.dataclass(frozen=True, init=False)
class Random:
    """A tensor argument, drawn afresh for each call.

    Floats are standard normal and integers lie in [-9, 9], unless `within` gives an interval.
    `then` transforms the drawn tensor, for instance to change its strides.
    """

    shape: tuple[int | Dynamic, ...]
    dtype: torch.dtype
    within: tuple[float, float] | None
    then: Callable[[torch.Tensor], torch.Tensor] | None

    def __init__(
        self,
        *shape: int | Dynamic,
        dtype: torch.dtype = torch.float32,
        within: tuple[float, float] | None = None,
        then: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        self.__dict__.update(shape=shape, dtype=dtype, within=within, then=then)

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(size, Dynamic) for size in self.shape)

    def shape_at(self, point: str) -> tuple[int, ...]:
        """The shape at "min", "opt" or "max"."""
        return tuple(
            getattr(size, point) if isinstance(size, Dynamic) else size for size in self.shape
        )

    def draw(self, point: str, generator: torch.Generator, device: torch.device) -> torch.Tensor:
        shape = self.shape_at(point)
        if self.dtype.is_complex:
            parts = Random(*shape, 2, dtype=self.dtype.to_real(), within=self.within)
            values = torch.view_as_complex(parts.draw(point, generator, device))
        elif not self.dtype.is_floating_point:
            low, high = self.within or ((0, 2) if self.dtype == torch.bool else (-9, 10))
            values = torch.randint(int(low), int(high), shape, generator=generator)
        elif self.within is None:
            values = torch.randn(shape, generator=generator, dtype=torch.float64)
        else:
            values = torch.empty(shape, dtype=torch.float64).uniform_(
                *self.within, generator=generator
            )
        values = values.to(device, self.dtype)
        return self.then(values) if self.then else values


@dataclasses.dataclass(frozen=True)
class Net:
    """A module with weights, built only when its case runs, in eval mode.

    `then` transforms it once it has its device and dtype, for instance to quantise it.
    """

    build: Callable[[], nn.Module]
    dtype: torch.dtype = torch.float32
    then: Callable[[nn.Module], nn.Module] | None = None


# These leave complex weights alone. `to` would drop their imaginary parts.
_CASTS: dict[torch.dtype, Callable[[nn.Module], nn.Module]] = {
    torch.float16: nn.Module.half,
    torch.bfloat16: nn.Module.bfloat16,
    torch.float32: nn.Module.float,
    torch.float64: nn.Module.double,
}


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.labels = getattr(function, "labels", {})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Case:
    """A model and its inputs. Its compiled results must agree with eager PyTorch's."""

    id: str
    model: Net | Callable[..., Any]
    args: Sequence[Any]  # `Random`s, tensors and plain values, nested at will
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    more: Sequence[Sequence[Any]] = ()  # the positional arguments of further calls
    # Compile options, named as in Torch-TensorRT.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tier: str = "standard"
    # The model cannot be captured as one graph, so only `torch.compile` can take it.
    breaks_graph: bool = False
    # For results that PyTorch leaves partly unspecified, such as the indices of tied values: maps
    # (outputs, *args) to the part that is specified, and only that is compared.
    observe: Callable[..., Any] | None = None
    output_dtypes: Sequence[torch.dtype | None] | None = None  # None means eager's dtype
    # Autocast must keep every sensitive op in float32, so the oracle allows them no extra noise.
    protected: bool = False
    segments: int | None = None  # how many accelerated segments there must be
    in_pytorch: Collection[str] = ()  # ops that must run in PyTorch, and in no segment
    accelerated: Collection[str] = ()  # ops that must be in a segment
    may_fall_back: bool = False  # other ops may run in PyTorch too
    needs: Collection[str] = ()  # optional packages, without which it is skipped
    link: str = ""  # the public bug report that it is modelled on
    # Only the backend's first frontend runs it, unless all are asked for. None: as `Cases` says.
    one_frontend: bool | None = None
    # Its calls differ in Python values, shapes or strides, which only `torch.compile` can follow.
    recompiles: bool = False
    # The model's casts must round as written. The oracle then allows no error for their dtypes,
    # and no other step at a quantiser's rounding boundary.
    exact_casts: bool = False
    training: bool = False  # the model is in training mode, and its gradients are checked too
    requirement: str = ""  # one that it cites, beside those that the suite can infer
    # Its results come from separate programs, so each is held to the precision of its own.
    bundled: bool = False
    # Dynamo keeps `item()` and ops such as `nonzero` in the graph, as with `fullgraph=True`.
    captures_data: bool = False
    # Makes smaller cases that share out its programs. They run if the backend refuses the whole.
    pieces: Callable[[], Iterable["Case"]] = tuple

    @property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(leaf, Random) and leaf.is_dynamic for leaf in self.leaves)

    @property
    def seed(self) -> int:
        return zlib.crc32(self.id.encode())

    def build(self, device: torch.device) -> nn.Module:
        """A new module, with the same weights each time."""
        if not isinstance(self.model, Net):
            return _Function(self.model).train(self.training)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            module = self.model.build()
            for part in module.modules():
                _randomize_norm(part)
        module, dtype = module.train(self.training).to(device), self.model.dtype
        module = _CASTS[dtype](module) if dtype in _CASTS else module.to(dtype)
        return self.model.then(module) if self.model.then else module

    def calls(
        self, device: torch.device, count: int | None = None
    ) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """New arguments for each call, or for the first `count`, with the same values each time.

        The first shape is used three times, since a backend may record a call and replay it later.
        """
        generator = torch.Generator().manual_seed(self.seed)

        def draw(args: Sequence[Any], point: str) -> Any:
            def leaf(spec: Any) -> Any:
                if isinstance(spec, Random):
                    return spec.draw(point, generator, device)
                return spec.to(device, copy=True) if isinstance(spec, torch.Tensor) else spec

            return pytree.tree_map(leaf, (tuple(args), dict(self.kwargs)))

        others = [(self.args, point) for point in ("min", "max") if self.is_dynamic]
        others += [(args, "opt") for args in self.more]
        first = (self.args, "opt")
        return [draw(*call) for call in (first, first, *others, first)[:count]]


def _randomize_norm(module: nn.Module) -> None:
    """A new norm layer has unit scale and zero shift, which would hide a backend ignoring them."""
    if "Norm" in type(module).__name__:
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in tensors:
            if tensor.is_floating_point():
                scales = name in ("weight", "running_var")
                nn.init.uniform_(tensor, *((0.5, 1.5) if scales else (-0.3, 0.3)))


@dataclasses.dataclass(frozen=True)
class Deferred:
    """A case that is too costly to make during collection. `make` may raise `SkipTest`."""

    id: str
    tier: str
    make: Callable[[str, torch.device], Case]  # takes the case id and the device
    training: bool = False


class Cases(NeedsPlugin):
    """The cases whose ids start with `area/`. The plugin collects each instance in a module."""

    def __init__(self, area: str, one_frontend: bool = False, requirement: str = "") -> None:
        """The last two are defaults for its cases; `one_frontend` not for the quick tier's."""
        super().__init__()
        self.area, self._one_frontend, self._requirement = area, one_frontend, requirement
        self.by_id: dict[str, Case | Deferred] = {}

    def add(self, name: str, model: Net | Callable[..., Any], *args: Any, **fields: Any) -> None:
        if (cited := fields.get("requirement", self._requirement)) and cited not in TITLES:
            raise ValueError(f"case {name} cites {cited!r}, which is not in the specification")
        self._keep(Case(f"{self.area}/{name}".replace("torch.", ""), model, args, **fields))

    def defer(
        self,
        name: str,
        make: Callable[[str, torch.device], Case],
        tier: str,
        training: bool = False,
    ) -> None:
        self._keep(Deferred(f"{self.area}/{name}", tier, make, training))

    def get(self, case_id: str, device: torch.device) -> Case:
        case = self.by_id[case_id]
        made = case.make(case_id, device) if isinstance(case, Deferred) else case
        if self._requirement and not made.requirement:
            made = dataclasses.replace(made, requirement=self._requirement)
        is_single = self._one_frontend and case.tier != "quick" and made.one_frontend is None
        return dataclasses.replace(made, one_frontend=True) if is_single else made

    def _keep(self, case: Case | Deferred) -> None:
        if case.id in self.by_id:
            raise ValueError(f"two cases have the id {case.id}")
        if not CASE_ID.fullmatch(case.id):
            raise ValueError(f"the case id {case.id!r} may hold only letters, digits and _./+=,-")
        if case.tier not in TIERS:
            raise ValueError(f"case {case.id} has the tier {case.tier!r}, not one of {TIERS}")
        self.by_id[case.id] = case
