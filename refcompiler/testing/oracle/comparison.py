"""Decides whether results agree with eager PyTorch. docs/conformance.md has the rules."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from refcompiler.testing import progress, requirements
from refcompiler.testing.oracle import op_kinds
from refcompiler.testing.oracle.lineage import Lineage
from refcompiler.testing.oracle.quantization import Boundaries, Quantized, in_float32, steps
from refcompiler.testing.oracle.records import (
    Call,
    Record,
    identical,
    is_float8,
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
from refcompiler.testing.outcomes import Wrong, gravity

MULTIPLE = 4  # a backend's error may be this many times eager's own error against float64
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
_CROSSING = 2  # a result may move this many times as far as boundary values can move it
_GROSS = 0.01  # a relative error above this, and well beyond its bound, is more than lost digits
_MOST_LISTED = 12  # of the other results that are wrong in a call
_FEW = 32  # smaller results get more noisy runs, since one run's error may be small by luck


class Margin(NamedTuple):
    """An error and its bound, both relative to the size of the result."""

    error: float
    bound: float

    @property
    def used(self) -> float:
        return self.error / self.bound


class _Values(NamedTuple):
    """A float result and its references, all in float64."""

    got: torch.Tensor
    eager: torch.Tensor
    exact: torch.Tensor
    size: torch.Tensor  # the magnitude of `exact`, or 0 where a value is special
    dtype: torch.dtype
    kinds: str  # describes the result and eager's, for messages


class Oracle:
    """Checks a backend's results for a series of calls against eager and float64 runs.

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
        self._autocast = autocast_dtype(options)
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
        self._dtypes = dict(zip(outputs, output_dtypes, strict=True)) if output_dtypes else {}
        self._noisy: dict[tuple[Precision, int], list[Record]] = {}
        self.closest: Margin | None = None  # the error nearest its bound, over all checks so far

    @functools.cached_property
    def exact(self) -> list[Record]:
        return self._run_widened(None, 0) if self._all_dtypes else self.eager

    @functools.cached_property
    def _boundaries(self) -> Boundaries | None:
        if self._exact_casts or not self.is_quantized:
            return None
        floor = FLOORS[self.precision.lowest]
        floors = floor, max(floor, _TF32_FLOOR * self._tf32)
        worst = [WORST_ELEMENT * each for each in floors]
        # At lower precisions so many values cross that a typical error shows what they do.
        typical = [max(each, WORST_ELEMENT * FLOORS[torch.float32]) for each in floors]
        return Boundaries(self._run_quantized, worst, typical)

    def _reach(self, index: int, name: str, like: torch.Tensor) -> torch.Tensor:
        """The elements of a result that depend on a value at a rounding boundary."""
        reach = torch.zeros_like(like, dtype=torch.bool)
        for displaced in self._results(index, name, like, "displaced"):
            reach |= ~identical(displaced, _as_tensor(self.exact[index].values[name]))
        return reach

    def _results(self, index: int, name: str, like: torch.Tensor, kind: str) -> list[torch.Tensor]:
        """One result of each run of a kind, unless rounding has changed a data-dependent shape."""
        if self._boundaries is None:
            return []
        runs = self.exact, *getattr(self._boundaries, kind)
        results = [_as_tensor(run[index].values[name]) for run in runs]
        return [x for x in results[1:] if x.shape == results[0].shape == like.shape]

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
        mixed = whole if self._autocast is None else precision(dtypes | {self._autocast}, True)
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

    def check(self, index: int, actual: Record) -> None:
        """Raise `Wrong` unless `actual` is a right result for the call with this index."""
        eager = self.eager[index]
        if actual.structure != eager.structure or actual.values.keys() != eager.values.keys():
            message = f"the outputs are nested as {actual.structure}, not as {eager.structure}"
            raise Wrong(message, kind="shape")
        failures = [
            (name, wrong if name.startswith("output") else self._as_mutation(wrong, index, name))
            for name in eager.values
            for wrong in self._faults(index, name, actual.values[name])
        ]
        if requirements.ALIASING in self.profiles:
            failures += [("", wrong) for wrong in self._sharing_faults(actual, eager)][:1]
        if failures:
            first = max(failures, key=lambda pair: gravity(pair[1].kind, pair[1].severity))[0]
            others = [name for name in dict(failures) if name not in (first, "")]
            listed = "".join(f"\n  also wrong: {name}" for name in others[:_MOST_LISTED])
            rest = f"\n  and {len(others) - _MOST_LISTED} more" * (len(others) > _MOST_LISTED)
            worst = Wrong.worst_of([wrong for _, wrong in failures], listed + rest)
            is_gradient = first.startswith("output['gradients']")
            with progress.stage("backward") if is_gradient else contextlib.nullcontext():
                raise worst

    def _as_mutation(self, wrong: Wrong, index: int, name: str) -> Wrong:
        """A wrong argument shows a write that was lost, or one that eager does not make."""
        if (index, name) not in self.writes:
            return Wrong(*wrong.args, kind="mutation", violates=["1.4"])
        return Wrong(*wrong.args, kind="mutation") if wrong.severity == "critical" else wrong

    def _sharing_faults(self, actual: Record, eager: Record) -> Iterator[Wrong]:
        # Autocast may insert a cast, which copies, so such outputs need not alias as in eager.
        loose = {
            pair for pair in eager.sharing if self._autocast and any(map(self._dtypes.get, pair))
        }
        for first, second in sorted((actual.sharing ^ eager.sharing) - loose):
            verb = "shares" if (first, second) in actual.sharing else "does not share"
            yield Wrong(f"{first} {verb} memory with {second}, unlike in eager", kind="alias")

    def _faults(self, index: int, name: str, got: Any) -> Iterator[Wrong]:
        expected = self.eager[index].values[name]
        # Only under autocast may an output's dtype differ from eager's.
        promised = self._dtypes.get(name)
        for wanted in {promised} if self._autocast else {None, promised}:
            if _kind(got) != _kind(expected, wanted):
                whose = "the case promises" if wanted else "eager gives"
                is_shaped = getattr(got, "shape", None) == getattr(expected, "shape", None)
                message = f"{name} is {_kind(got)}, but {whose} {_kind(expected, wanted)}"
                yield Wrong(message, kind="dtype" if is_shaped else "shape")
                return
        if isinstance(expected, float) or _is_complex(expected):
            yield from self._float_faults(index, name, _as_tensor(got))
        elif not isinstance(expected, torch.Tensor):
            if got != expected:
                yield Wrong(f"{name} is {got!r}, but eager gives {expected!r}")
        elif self.closest is not None and torch.equal(got, expected):
            return  # eager's own result is always right, and one margin has been noted
        elif expected.is_floating_point() and not is_float8(expected.dtype):
            yield from self._float_faults(index, name, got)
        else:
            bad = ~identical(got, expected) if is_float8(got.dtype) else got != expected
            rule = "it must match exactly"
            if self._boundaries and bad.any():
                bad &= ~self._has_crossed(index, name, got)
                rule += ", but for one step at a rounding boundary"
            rule += f"\n{_kinds(got, expected)}"
            yield from _mismatches(bad, name, got, expected, rule, "value")

    def _has_crossed(self, index: int, name: str, got: torch.Tensor) -> torch.Tensor:
        """The elements of an integer or float8 result that a rounding boundary accounts for."""
        exact = self.exact[index].values[name]
        if exact.shape != got.shape:
            return torch.zeros_like(got, dtype=torch.bool)
        crossed = self._results(index, name, got, "crossed")
        most = max((int((steps(x) - steps(exact)).abs().max()) for x in crossed), default=0)
        most *= 1 if got.itemsize == 1 else _CROSSING  # a wider one is a sum of quantised values
        return (steps(got) - steps(exact)).abs() <= most * self._reach(index, name, got)

    def _float_faults(self, index: int, name: str, got: torch.Tensor) -> Iterator[Wrong]:
        eager, exact = (_as_tensor(run[index].values[name]) for run in (self.eager, self.exact))
        kinds = _kinds(got, eager)
        dtype, got, eager, exact = got.dtype, got.double(), eager.double(), exact.double()
        if exact.shape != eager.shape:  # a data-dependent shape that rounding has changed
            exact = eager
        as_eager = identical(got, eager)
        # Fused ops may overflow where eager does, or avoid it as float64 does. Accept either.
        special = ~got.isfinite() | ~(exact.isfinite() | eager.isfinite())
        unmatched = special & ~as_eager & ~identical(got, exact.to(dtype).double())
        if unmatched.any():
            rule = f"a NaN or infinity must match eager or float64\n{kinds}"
            # One that comes from nowhere is a wrong value like any other.
            is_due = ~(eager.isfinite() & exact.to(dtype).isfinite()) | self.has_special_inputs
            yield from _mismatches(unmatched & ~is_due, name, got, eager, rule, "value")
            if requirements.SPECIAL_VALUES in self.profiles:
                yield from _mismatches(unmatched & is_due, name, got, eager, rule, "special value")
        exact = torch.where(exact.isfinite(), exact, eager)
        size, reach = exact.abs().nan_to_num(0, 0, 0) * ~special, self._reach(index, name, got)
        values = _Values(got, eager, exact, size, dtype, kinds)
        if (compared := ~special & ~reach).any():
            yield from self._bound_faults(index, name, values, compared, [])
        if (compared := ~special & reach).any():
            crossed = self._results(index, name, got, "crossed")
            yield from self._bound_faults(index, name, values, compared, crossed)

    def _bound_faults(
        self,
        index: int,
        name: str,
        values: _Values,
        compared: torch.Tensor,
        crossed: Sequence[torch.Tensor],
    ) -> Iterator[Wrong]:
        """Hold the `compared` elements to their bounds, which the `crossed` results widen."""
        got, eager, exact, size, dtype, kinds = values
        as_eager = identical(got, eager)

        def errors(result: torch.Tensor) -> torch.Tensor:
            return (result - exact).nan_to_num(0, 0, 0).abs() * compared

        error = errors(got)
        scale, spacing = _rms(size), torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        reference_errors = [errors(eager), *(errors(x) * _CROSSING / MULTIPLE for x in crossed)]
        precision, floor = self.allowance_for(index, name)
        # Runs with simulated rounding noise only widen the bounds, so make them only on failure.
        for samples in range((4 if got.numel() < _FEW else 1) + 1):
            if samples:
                noisy = _as_tensor(self._noisy_run(precision, samples - 1)[index].values[name])
                reference_errors += [errors(noisy)] if noisy.shape == exact.shape else []
            rms_bound = MULTIPLE * max(map(_rms, reference_errors)) + floor * scale + spacing
            bounds = MULTIPLE * max(float(each.max()) for each in reference_errors) + spacing
            limits = bounds + WORST_ELEMENT * floor * (size + scale)
            if is_right := as_eager.all() or (_rms(error) <= rms_bound and (error <= limits).all()):
                break
        worst = tuple(map(int, torch.unravel_index((error / limits).argmax(), got.shape)))
        for pair in ((_rms(error), rms_bound), (float(error[worst]), float(limits[worst]))):
            self._note(Margin(*(part / (scale or 1) for part in pair)))
        if not is_right:
            is_gross = (error > (_GROSS * (size + scale)).maximum(MULTIPLE * limits)).any()
            yield Wrong(
                f"{name} is too far from float64\n{kinds}\n"
                f"  worst element {list(worst)}: got {got[worst]:.9g}, eager {eager[worst]:.9g}, "
                f"float64 {exact[worst]:.9g}\n"
                f"  its error {error[worst]:.3g}, bound {limits[worst]:.3g}; "
                f"RMS error {_rms(error):.3g}, bound {rms_bound:.3g}",
                severity="critical" if is_gross else "minor",
            )

    def _note(self, margin: Margin) -> None:
        if margin.bound and all(map(math.isfinite, margin)):
            self.closest = max(self.closest or margin, margin, key=lambda each: each.used)

    def _noisy_run(self, precision: Precision, sample: int) -> list[Record]:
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


def _kind(value: Any, dtype: torch.dtype | None = None) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {dtype or value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return f"a {type(value).__name__}"


def _kinds(got: torch.Tensor, expected: torch.Tensor) -> str:
    return f"  expected {_kind(expected)}\n  actual   {_kind(got)}"


def _as_tensor(value: Any) -> torch.Tensor:
    """A complex tensor gains a last dimension, for its real and imaginary parts."""
    if _is_complex(value):
        return torch.view_as_real(value.resolve_conj())
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)


def _is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_complex()


def _is_special(value: Any) -> bool:
    is_float = isinstance(value, float) or (torch.is_tensor(value) and value.is_floating_point())
    return (is_float or _is_complex(value)) and not _as_tensor(value).double().isfinite().all()


def _rms(values: torch.Tensor) -> float:
    largest = float(values.max())  # scaled first, so that huge values do not overflow
    return largest * float((values / largest).square().mean().sqrt()) if largest else 0.0


def _mismatches(
    bad: torch.Tensor, name: str, got: torch.Tensor, expected: torch.Tensor, rule: str, kind: str
) -> Iterator[Wrong]:
    if bad.any():
        gaps = (got.double() - expected.double()).abs().nan_to_num(math.inf, math.inf)
        worst = tuple(map(int, torch.unravel_index(gaps.where(bad, -1).argmax(), got.shape)))
        yield Wrong(
            f"{name}{list(worst)} is {got[worst].item()}, but eager gives {expected[worst].item()} "
            f"(the worst of {int(bad.sum())} that differ, in {bad.numel()}); {rule}",
            kind=kind,
        )
