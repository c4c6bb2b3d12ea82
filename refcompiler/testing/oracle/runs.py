"""The runs of a case that a backend's results are compared with."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from refcompiler.testing import progress, requirements
from refcompiler.testing.oracle import op_kinds
from refcompiler.testing.oracle.lineage import Lineage
from refcompiler.testing.oracle.quantization import Boundaries, Quantized, in_float32
from refcompiler.testing.oracle.records import (
    Call,
    Record,
    is_unchanged,
    named_leaves,
    record,
)
from refcompiler.testing.oracle.references import (
    DtypeRecorder,
    Float64,
    Precision,
    widen_call,
    widen_module,
)

WORST_ELEMENT = 4  # a single element is allowed this many times the floor
# The floor is the relative error that is always allowed, even where eager is exact. That of float32
# leaves room for math libraries' differing approximations.
FLOORS = {
    torch.float64: 2.0**-49,
    torch.float32: 2.0**-20,
    torch.float16: 2.0**-10,
    torch.bfloat16: 2.0**-7,
}
_TF32_FLOOR = 2.0**-10


class ReferenceRuns:
    """Runs a series of calls in eager and in float64, and knows what precision they ask for.

    `build` and `calls` must return new objects with the same values each time.
    """

    def __init__(
        self,
        build: Callable[[], nn.Module],
        calls: Callable[[], Sequence[Call]],
        *,
        options: Mapping[str, Any],
        tf32: bool,
        half_accumulation: bool,
        observe: Callable[..., Any] | None = None,
        output_dtypes: Sequence[torch.dtype | None] | None = None,
        protected: bool = False,
        exact_casts: bool = False,
        bundled: bool = False,
        profiles: Collection[str] = requirements.PROFILES,
        device: torch.device = torch.device("cpu"),  # noqa: B008
    ) -> None:
        """What is not in `profiles` goes unchecked. `device` is that of `build` and `calls`."""
        self.profiles, self.device = profiles, device
        self._build, self._calls, self._observe = build, calls, observe
        self._exact_casts = exact_casts
        recorder = DtypeRecorder(exact_casts)
        self.eager = self._run_eager(recorder)
        # Programs that share a case are not quantised just because one of them is.
        self.is_quantized = recorder.is_quantized and not bundled
        self.ops = {name: sorted(dtypes) for name, dtypes in sorted(recorder.ops.items())}
        self.autocast = autocast_dtype(options)
        self._options, self._protected = options, protected
        self._half_accumulation = half_accumulation and not options.get("use_fp32_acc")
        self._narrowed = {torch.float32} if options.get("truncate_double") else set()
        self._narrowed |= {torch.float32} if self.is_quantized else set()
        self._all_dtypes = dtypes = recorder.dtypes | self._narrowed
        self._tf32 = (
            tf32
            and recorder.has_matmul
            and torch.float32 in dtypes
            and not options.get("disable_tf32")
        )
        self._has_own_bounds = bundled and len(dtypes) > 1
        self.precision, self.floor = self._allowance(dtypes)  # the loosest of any result
        outputs = [name for name in self.eager[0].values if name.startswith("output")]
        self.promised_dtypes = (
            dict(zip(outputs, output_dtypes, strict=True)) if output_dtypes else {}
        )
        self._noisy: dict[tuple[Precision, int], list[Record]] = {}

    @functools.cached_property
    def exact(self) -> list[Record]:
        return self._run_widened(None, 0) if self._all_dtypes else self.eager

    @functools.cached_property
    def boundaries(self) -> Boundaries | None:
        if self._exact_casts or not self.is_quantized:
            return None
        floor = FLOORS[self.precision.lowest]
        floors = floor, max(floor, _TF32_FLOOR * self._tf32)
        worst = [WORST_ELEMENT * each for each in floors]
        # At lower precisions so many values cross that a typical error shows what they do.
        typical = [max(each, WORST_ELEMENT * FLOORS[torch.float32]) for each in floors]
        return Boundaries(self._run_quantized, worst, typical)

    def allowance_for(self, index: int, name: str) -> tuple[Precision, float]:
        """How coarsely one result of one call may be computed, and its floor."""
        if self._has_own_bounds and (dtypes := self._lineages[index].get(name)) is not None:
            return self._allowance(dtypes | self._narrowed)
        return self.precision, self.floor

    def _allowance(self, dtypes: set[torch.dtype]) -> tuple[Precision, float]:
        def precision(asked: set[torch.dtype], every_op: bool) -> Precision:
            lowest = max(asked, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
            in_half = self._half_accumulation and torch.float16 in asked
            return Precision(lowest, self._tf32, in_half, every_op)

        whole = precision(dtypes, False)
        mixed = whole if self.autocast is None else precision(dtypes | {self.autocast}, True)
        floor = self._options.get("autocast_tolerance") or max(
            FLOORS[mixed.lowest], _TF32_FLOOR * self._tf32
        )
        return whole if self._protected else mixed, floor

    @functools.cached_property
    def _lineages(self) -> list[dict[str, set[torch.dtype]]]:
        """For each call, the dtypes that went into each of its tensors."""
        module, calls, lineage = self._build(), self._calls(), Lineage(self._exact_casts)
        with progress.stage("eager"), torch.no_grad(), lineage:
            runs = [record(module, call, self._observe)[0].values for call in calls]
        return [{k: lineage.of(x) for k, x in run.items() if torch.is_tensor(x)} for run in runs]

    @property
    def has_special_results(self) -> bool:
        return any(map(_is_special, (x for run in self.eager for x in run.values.values())))

    def _run_eager(self, recorder: DtypeRecorder) -> list[Record]:
        """Also finds whether the inputs hold NaN or infinity, and which of them eager writes to."""
        module, calls = self._build(), self._calls()

        def inputs() -> dict[tuple[int | None, str], Any]:
            found: dict[Any, Any] = {(None, name): x for name, x in module.named_buffers()}
            for index, (args, kwargs) in enumerate(calls):
                leaves = named_leaves(args=args, kwargs=kwargs)
                found.update(((index, name), x) for name, x in leaves.items())
            return found

        recorder.is_quantized = any(op_kinds.is_torchao(type(x)) for x in module.parameters())
        before = {key: x.clone() if torch.is_tensor(x) else x for key, x in inputs().items()}
        # A buffer's infinities are the model's own business, as those of a causal mask are.
        self.has_special_inputs = any(_is_special(x) for k, x in before.items() if k[0] is not None)
        records = self._run(module, calls, recorder, torch.get_default_dtype())
        self.writes = {
            key
            for key, x in inputs().items()
            if torch.is_tensor(x) and not (key in before and is_unchanged(x, before[key]))
        }
        return records

    def _run_widened(self, noise: Precision | None, seed: int) -> list[Record]:
        if self.is_quantized:
            return self._run_quantized(Quantized(noise, seed, self._exact_casts))
        module, calls = widen_module(self._build()), list(map(widen_call, self._calls()))
        with progress.stage("eager"):
            return self._run(module, calls, Float64(noise, seed, self._exact_casts), torch.float64)

    def _run_quantized(self, mode: Quantized) -> list[Record]:
        calls = [widen_call(call, torch.float32) for call in self._calls()]
        # CUDA's other attention kernels would be chosen for float32, and then refuse float64.
        with progress.stage("eager"), sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
            return self._run(in_float32(self._build()), calls, mode, torch.float32)

    def _run(
        self, module: nn.Module, calls: Sequence[Call], mode: Any, default: torch.dtype
    ) -> list[Record]:
        def under_mode(*args: Any, **kwargs: Any) -> Any:
            with mode, _default_dtype(default):
                return module(*args, **kwargs)

        # `torch.cond` calls Dynamo, which under a mode would mark its code as never to be compiled.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return [record(under_mode, call, self._observe)[0] for call in calls]

    def noisy_run(self, precision: Precision, sample: int) -> list[Record]:
        if (precision, sample) not in self._noisy:
            self._noisy[precision, sample] = self._run_widened(precision, sample)
        return self._noisy[precision, sample]


def tightening(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a backend's options that narrow the bounds. None of them may widen one."""
    return {name: options[name] for name in ("disable_tf32", "use_fp32_acc") if name in options}


def autocast_dtype(options: Mapping[str, Any]) -> torch.dtype | None:
    halves = [
        d for d in (torch.float16, torch.bfloat16) if d in options.get("enabled_precisions", ())
    ]
    if not (halves or options.get("enable_autocast") or options.get("autocast_tolerance")):
        return None
    return options.get("autocast_low_precision_type") or [*halves, torch.float16][0]


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def as_tensor(value: Any) -> torch.Tensor:
    """A complex tensor gains a last dimension, for its real and imaginary parts."""
    if is_complex(value):
        return torch.view_as_real(value.resolve_conj())
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)


def is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_complex()


def _is_special(value: Any) -> bool:
    is_float = isinstance(value, float) or (torch.is_tensor(value) and value.is_floating_point())
    return (is_float or is_complex(value)) and not as_tensor(value).double().isfinite().all()
