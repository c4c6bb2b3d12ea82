"""Decides whether results agree with eager PyTorch. docs/conformance.md has the rules."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from refcompiler.testing.oracle.references import DtypeRecorder, Float64, Precision, widen_call
from refcompiler.testing.outcomes import Wrong
from refcompiler.torch_compat import pytree

Call = tuple[tuple[Any, ...], dict[str, Any]]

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
_MOST_LISTED = 12  # of the other results that are wrong in a call
_FEW = 32  # smaller results get more noisy runs, since one run's error may be small by luck


@dataclasses.dataclass(frozen=True)
class Record:
    """What one call did: its outputs and its arguments afterwards, copied, by name."""

    values: dict[str, Any]
    structure: str
    sharing: frozenset[tuple[str, str]]  # the pairs of tensors that share memory


class Margin(NamedTuple):
    """An error and its bound, both relative to the size of the result."""

    error: float
    bound: float

    @property
    def used(self) -> float:
        return self.error / self.bound


def record(
    function: Callable[..., Any], call: Call, observe: Callable[..., Any] | None = None
) -> tuple[Record, Any]:
    """Make a call, and return its record and its live outputs."""
    args, kwargs = call
    outputs = function(*args, **kwargs)
    seen = outputs if observe is None else observe(outputs, *args)
    named = {"output": seen, "args": args, "kwargs": kwargs}
    values = {
        name + pytree.keystr(path): leaf
        for name, nest in named.items()
        for path, leaf in pytree.tree_flatten_with_path(nest)[0]
    }
    tensors = {name: x for name, x in values.items() if isinstance(x, torch.Tensor)}
    by_memory = collections.defaultdict(list)
    for name, x in tensors.items():
        if x.numel():
            by_memory[x.untyped_storage().data_ptr()].append(name)
    sharing = frozenset(
        pair for names in by_memory.values() for pair in itertools.combinations(names, 2)
    )
    copies = {name: x.detach().clone() for name, x in tensors.items()}
    return Record({**values, **copies}, repr(pytree.tree_structure(outputs)), sharing), outputs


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
    ) -> None:
        self._build, self._calls, self._observe = build, calls, observe
        self._exact_casts = exact_casts
        recorder = DtypeRecorder(exact_casts)
        self.eager = self._run(recorder, widened=False)
        self._autocast = low = _autocast_dtype(options)
        dtypes = recorder.dtypes | ({torch.float32} if options.get("truncate_double") else set())
        tf32 = (
            tf32
            and recorder.has_matmul
            and torch.float32 in dtypes
            and not options.get("disable_tf32")
        )

        def precision(asked: set[torch.dtype], every_op: bool) -> Precision:
            lowest = max(asked, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
            in_half = (
                half_accumulation and torch.float16 in asked and not options.get("use_fp32_acc")
            )
            return Precision(lowest, tf32, in_half, every_op)

        whole = precision(dtypes, False)
        mixed = whole if low is None else precision(dtypes | {low}, True)
        self.precision = whole if protected else mixed
        self.floor = options.get("autocast_tolerance") or max(
            FLOORS[mixed.lowest], _TF32_FLOOR * tf32
        )
        outputs = [name for name in self.eager[0].values if name.startswith("output")]
        self._dtypes = dict(zip(outputs, output_dtypes, strict=True)) if output_dtypes else {}
        self.exact = (
            self._run(Float64(None, 0, exact_casts), widened=True) if dtypes else self.eager
        )
        self._noisy: list[list[Record]] = []
        self.closest: Margin | None = None  # the error nearest its bound, over all checks so far

    def _run(self, mode: Any, widened: bool) -> list[Record]:
        module, calls = self._build(), self._calls()
        if widened:
            module, calls = module.double(), list(map(widen_call, calls))

        def under_mode(*args: Any, **kwargs: Any) -> Any:
            with mode, _default_dtype(torch.float64 if widened else torch.get_default_dtype()):
                return module(*args, **kwargs)

        with torch.no_grad():
            return [record(under_mode, call, self._observe)[0] for call in calls]

    def check(self, index: int, actual: Record) -> None:
        """Raise `Wrong` unless `actual` is a right result for the call with this index."""
        eager = self.eager[index]
        if actual.structure != eager.structure or actual.values.keys() != eager.values.keys():
            raise Wrong(f"the outputs are nested as {actual.structure}, not as {eager.structure}")
        failures = {}
        for name in eager.values:
            try:
                self._check_value(index, name, actual.values[name])
            except Wrong as wrong:
                failures[name] = wrong
        if failures:
            first, *others = failures
            listed = "".join(f"\n  also wrong: {name}" for name in others[:_MOST_LISTED])
            rest = f"\n  and {len(others) - _MOST_LISTED} more" * (len(others) > _MOST_LISTED)
            raise Wrong(f"{failures[first]}{listed}{rest}")
        # Autocast may insert a cast, which copies, so such outputs need not alias as in eager.
        loose = {
            pair for pair in eager.sharing if self._autocast and any(map(self._dtypes.get, pair))
        }
        for first, second in sorted((actual.sharing ^ eager.sharing) - loose):
            verb = "shares" if (first, second) in actual.sharing else "does not share"
            raise Wrong(f"{first} {verb} memory with {second}, unlike in eager")

    def _check_value(self, index: int, name: str, got: Any) -> None:
        expected = self.eager[index].values[name]
        # Only under autocast may an output's dtype differ from eager's.
        promised = self._dtypes.get(name)
        for wanted in {promised} if self._autocast else {None, promised}:
            if _kind(got) != _kind(expected, wanted):
                whose = "the case promises" if wanted else "eager gives"
                raise Wrong(f"{name} is {_kind(got)}, but {whose} {_kind(expected, wanted)}")
        if isinstance(expected, float):
            self._check_floats(index, name, _as_tensor(got))
        elif not isinstance(expected, torch.Tensor):
            if got != expected:
                raise Wrong(f"{name} is {got!r}, but eager gives {expected!r}")
        elif self.closest is not None and torch.equal(got, expected):
            return  # eager's own result is always right, and one margin has been noted
        elif expected.is_floating_point():
            self._check_floats(index, name, got)
        else:
            rule = f"it must match exactly\n{_kinds(got, expected)}"
            _raise_if_any(got != expected, name, got, expected, rule)

    def _check_floats(self, index: int, name: str, got: torch.Tensor) -> None:
        eager, exact = (_as_tensor(run[index].values[name]) for run in (self.eager, self.exact))
        kinds = _kinds(got, eager)
        dtype, got, eager, exact = got.dtype, got.double(), eager.double(), exact.double()
        if exact.shape != eager.shape:  # a data-dependent shape that rounding has changed
            exact = eager
        as_eager = identical(got, eager)
        # Fused ops may overflow where eager does, or avoid it as float64 does. Accept either.
        special = ~got.isfinite() | ~(exact.isfinite() | eager.isfinite())
        unmatched = special & ~as_eager & ~identical(got, exact.to(dtype).double())
        rule = "a NaN or infinity must match eager or float64"
        _raise_if_any(unmatched, name, got, eager, f"{rule}\n{kinds}")
        exact = torch.where(exact.isfinite(), exact, eager)
        compared = ~special
        if not compared.any():
            return

        def errors(values: torch.Tensor) -> torch.Tensor:
            return (values - exact).nan_to_num(0, 0, 0).abs() * compared

        error, size = errors(got), exact.abs().nan_to_num(0, 0, 0) * compared
        scale, spacing = _rms(size), torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        reference_errors = [errors(eager)]
        # Runs with simulated rounding noise only widen the bounds, so make them only on failure.
        for samples in range((4 if got.numel() < _FEW else 1) + 1):
            if samples:
                noisy = _as_tensor(self._noisy_run(samples - 1)[index].values[name])
                reference_errors += [errors(noisy)] if noisy.shape == exact.shape else []
            rms_bound = MULTIPLE * max(map(_rms, reference_errors)) + self.floor * scale + spacing
            bounds = MULTIPLE * max(float(each.max()) for each in reference_errors) + spacing
            limits = bounds + WORST_ELEMENT * self.floor * (size + scale)
            if is_right := as_eager.all() or (_rms(error) <= rms_bound and (error <= limits).all()):
                break
        worst = tuple(map(int, torch.unravel_index((error / limits).argmax(), got.shape)))
        for pair in ((_rms(error), rms_bound), (float(error[worst]), float(limits[worst]))):
            self._note(Margin(*(part / (scale or 1) for part in pair)))
        if not is_right:
            raise Wrong(
                f"{name} is too far from float64\n{kinds}\n"
                f"  worst element {list(worst)}: got {got[worst]:.9g}, eager {eager[worst]:.9g}, "
                f"float64 {exact[worst]:.9g}\n"
                f"  its error {error[worst]:.3g}, bound {limits[worst]:.3g}; "
                f"RMS error {_rms(error):.3g}, bound {rms_bound:.3g}"
            )

    def _note(self, margin: Margin) -> None:
        if margin.bound and all(map(math.isfinite, margin)):
            self.closest = max(self.closest or margin, margin, key=lambda each: each.used)

    def _noisy_run(self, sample: int) -> list[Record]:
        if sample == len(self._noisy):
            self._noisy.append(
                self._run(Float64(self.precision, sample, self._exact_casts), widened=True)
            )
        return self._noisy[sample]


def _autocast_dtype(options: Mapping[str, Any]) -> torch.dtype | None:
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
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)


def identical(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _rms(values: torch.Tensor) -> float:
    largest = float(values.max())  # scaled first, so that huge values do not overflow
    return largest * float((values / largest).square().mean().sqrt()) if largest else 0.0


def _raise_if_any(
    bad: torch.Tensor, name: str, got: torch.Tensor, expected: torch.Tensor, rule: str
) -> None:
    if bad.any():
        wide = torch.complex128 if got.is_complex() else torch.float64
        gaps = (got.to(wide) - expected.to(wide)).abs().nan_to_num(math.inf, math.inf)
        worst = tuple(map(int, torch.unravel_index(gaps.where(bad, -1).argmax(), got.shape)))
        raise Wrong(
            f"{name}{list(worst)} is {got[worst].item()}, but eager gives {expected[worst].item()} "
            f"(the worst of {int(bad.sum())} that differ, in {bad.numel()}); {rule}"
        )
