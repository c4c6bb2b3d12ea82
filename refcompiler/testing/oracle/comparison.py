"""Decides whether results agree with eager PyTorch. docs/conformance.md has the rules."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from refcompiler.testing import progress, requirements
from refcompiler.testing.oracle.quantization import steps
from refcompiler.testing.oracle.records import Record, identical, is_float8
from refcompiler.testing.oracle.runs import WORST_ELEMENT, ReferenceRuns, as_tensor, is_complex
from refcompiler.testing.outcomes import Wrong, gravity

MULTIPLE = 4  # a backend's error may be this many times eager's own error against float64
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


class Oracle(ReferenceRuns):
    """Checks a backend's results for a series of calls against the reference runs."""

    closest: Margin | None = None  # the error nearest its bound, over all checks so far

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
        promised = self.promised_dtypes if self.autocast else {}
        loose = {pair for pair in eager.sharing if any(map(promised.get, pair))}
        for first, second in sorted((actual.sharing ^ eager.sharing) - loose):
            verb = "shares" if (first, second) in actual.sharing else "does not share"
            yield Wrong(f"{first} {verb} memory with {second}, unlike in eager", kind="alias")

    def _faults(self, index: int, name: str, got: Any) -> Iterator[Wrong]:
        expected = self.eager[index].values[name]
        # Only under autocast may an output's dtype differ from eager's.
        promised = self.promised_dtypes.get(name)
        for wanted in {promised} if self.autocast else {None, promised}:
            if _kind(got) != _kind(expected, wanted):
                whose = "the case promises" if wanted else "eager gives"
                is_shaped = getattr(got, "shape", None) == getattr(expected, "shape", None)
                message = f"{name} is {_kind(got)}, but {whose} {_kind(expected, wanted)}"
                yield Wrong(message, kind="dtype" if is_shaped else "shape")
                return
        if isinstance(expected, float) or is_complex(expected):
            yield from self._float_faults(index, name, as_tensor(got))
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
            if self.boundaries and bad.any():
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

    def _reach(self, index: int, name: str, like: torch.Tensor) -> torch.Tensor:
        """The elements of a result that depend on a value at a rounding boundary."""
        reach = torch.zeros_like(like, dtype=torch.bool)
        for displaced in self._results(index, name, like, "displaced"):
            reach |= ~identical(displaced, as_tensor(self.exact[index].values[name]))
        return reach

    def _results(self, index: int, name: str, like: torch.Tensor, kind: str) -> list[torch.Tensor]:
        """One result of each run of a kind, unless rounding has changed a data-dependent shape."""
        if self.boundaries is None:
            return []
        runs = self.exact, *getattr(self.boundaries, kind)
        results = [as_tensor(run[index].values[name]) for run in runs]
        return [x for x in results[1:] if x.shape == results[0].shape == like.shape]

    def _float_faults(self, index: int, name: str, got: torch.Tensor) -> Iterator[Wrong]:
        eager, exact = (as_tensor(run[index].values[name]) for run in (self.eager, self.exact))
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
                noisy = as_tensor(self.noisy_run(precision, samples - 1)[index].values[name])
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


def _kind(value: Any, dtype: torch.dtype | None = None) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {dtype or value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return f"a {type(value).__name__}"


def _kinds(got: torch.Tensor, expected: torch.Tensor) -> str:
    return f"  expected {_kind(expected)}\n  actual   {_kind(got)}"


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
