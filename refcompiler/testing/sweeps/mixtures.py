"""Programs that change several things about a sample at once, at random but the same in every run.

Many faults need two or three conditions to meet, such as a dtype, a size of 1 and an argument.
A program with many changes tries many such combinations for the price of one compilation.
"""

import dataclasses
import functools
import re
import unittest
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from refcompiler.testing import opinfo
from refcompiler.testing.cases import Case
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.sweeps import bundles, mutations, neighbours
from refcompiler.testing.sweeps.trials import (
    result_shapes,
    results,
    tensors_in,
    writes_to_an_operand,
)
from refcompiler.testing.sweeps.variations import fixed
from refcompiler.testing.templates import operands
from refcompiler.torch_compat import is_alias

_ATTEMPTS = 4  # at one program, or at one change to its sample
_LAYOUTS = [
    name for name in operands.LAYOUTS if name != "expanded"
]  # that one is made in the graph
_CPU = torch.device("cpu")


class Family(NamedTuple):
    """The dtypes of a case's programs. A backend that lacks one of them skips only this family."""

    source: str  # the dtype of the samples that they start from
    dtypes: Sequence[torch.dtype]
    others: Sequence[torch.dtype]  # for one operand of several, now and then


class Rules(NamedTuple):
    """How many programs an op gets, and which changes leave its result specified."""

    programs: int
    keeps_its_numbers: bool = False
    keeps_its_shapes: bool = False
    keeps_its_values: bool = False
    mixes_dtypes: bool = True
    takes_special_values: bool = False
    in_place: bool = True
    avoids: str | None = None  # samples, as a regular expression on their description


@dataclasses.dataclass(frozen=True)
class _Draw:
    op_name: str
    rules: Rules
    family: Family
    training: bool
    observer_for: Callable[[str, Sample], bundles.Observer | None]
    random: Random

    def happens(self, chance: float) -> bool:
        return self.random.random() < chance

    @functools.cached_property
    def samples(self) -> list[Sample]:
        found = opinfo.samples(self.op_name, self.family.source)
        return [found[name] for name in sorted(found) if mutations.is_small(found[name])]

    def sample(self) -> Sample | None:
        """A sample with those of several random changes that eager accepts."""
        random, rules, family = self.random, self.rules, self.family
        # Empty and 0-dim samples are many, and show little.
        weights = [1 if x.tensors[0].numel() > 1 else 0.08 for x in self.samples]
        [sample] = random.choices(self.samples, weights)
        source, dtype = opinfo.DTYPES[family.source], random.choice(family.dtypes)
        variant = opinfo.database()[self.op_name].inplace_variant
        numbers, shapes = not rules.keeps_its_numbers, not rules.keeps_its_shapes

        def other_dtypes(x: Sample) -> Sample:
            return mutations.in_dtypes(x, dtype, [dtype, random.choice(family.others)], random)

        changes: list[tuple[float, Callable[[Sample], Sample]]] = [
            (0.7 * shapes, lambda x: mutations.reshaped(x, random)),
            (0.4 * shapes, lambda x: mutations.reshaped(x, random)),
            (0.5 * numbers, lambda x: mutations.crossed(x, self.samples, random)),
            (0.6 * numbers, lambda x: mutations.with_other_numbers(x, random)),
            (0.2 * numbers, lambda x: mutations.with_a_scalar(x, random)),
            (0.2 * rules.mixes_dtypes, other_dtypes),
            (0.15 * rules.in_place, lambda x: mutations.in_place(x, variant)),
        ]
        sample = mutations.in_dtypes(sample, source, [dtype], random)
        is_valid = False
        for chance, change in changes:
            for _ in range(2 * self.happens(chance)):
                changed = change(sample)
                if not _is_same(changed, sample) and _is_sound(changed):
                    sample, is_valid = changed, True
                    break
        if rules.avoids and re.search(rules.avoids, sample.described):
            return None
        return sample if (is_valid or _is_sound(sample)) and _is_traced_right(sample) else None

    def values(self, sample: Sample) -> list[list[torch.Tensor]]:
        """The operands of each call. Where eager rejects a kind of values, the sample's own."""
        own = sample.tensors
        function = sample.as_function(_CPU, copying=True)[0]
        is_special = self.rules.takes_special_values and not self.training
        scale = self.random.choice([1 / 512, 1 / 8, 1 / 8, 8]) if is_special else 1 / 8
        infinite = self.random.choice(["infinite", "minus-infinity"])
        kinds: list[str | float] = ["ties", scale]
        kinds += ["nan", infinite] if is_special else ["negated", "own"]
        calls = [own]
        for kind in kinds:
            changed = [_with_values(x, kind, self.family) for x in own]
            is_usable = not self.rules.keeps_its_values and _runs(function, changed, is_special)
            calls.append(changed if is_usable else own)
        return calls

    def part(self) -> bundles.Part | None:
        if not (self.samples and (sample := self.sample())):
            return None
        calls, observe = self.values(sample), self.observer_for(self.op_name, sample)
        function, is_in_place = sample.as_function(_CPU)[0], sample.op is not self.samples[0].op
        writes = is_in_place or writes_to_an_operand(sample)
        copies = [x.clone() for x in calls[0]]
        result = function(*copies)
        # A caller may overwrite the results, so none may be a view of a weight.
        takes_weights = len(copies) > 1 and not (writes or _has_a_view(result, copies))
        lines, given, specs = [], [], []
        weights: dict[int, torch.Tensor] = {}
        for at, versions in enumerate(zip(*calls, strict=True)):
            x, name = versions[0], f"x{at}"
            is_free = not (self.rules.keeps_its_values or writes) and _is_data(x, self.family)
            producer = neighbours.producer(x, is_free, self.random) if self.happens(0.45) else None
            if producer:
                versions = tuple(map(producer.undo, versions))
                lines.append(f"{name} = {producer.source.format(x=name, shape=[*x.shape])}")
            layout = self.random.choice(_LAYOUTS) if self.happens(0.35) else None
            if takes_weights and not (weights or layout) and self.happens(0.3):
                weights[at] = versions[0].contiguous()
            else:
                specs.append([fixed(each, layout) for each in versions])
            given.append(_described(name, versions[0], "weight" if at in weights else layout))
        names = [f"x{at}" for at in range(len(given))]
        lines.append(f"y = op({', '.join(names)})")
        if observe:  # it needs the op's own result, and its first operand
            lines.append("return y, x0.clone()")
        else:
            may_write = not (0 in weights or "expand" in lines[0])
            lines += neighbours.consumers(result, writes, may_write, self.training, self.random)
        scope = {"op": function, "torch": torch, "F": F}
        exec(f"def program({', '.join(names)}): {'; '.join(lines)}", scope)
        op = self.op_name + "_" * is_in_place
        label = f"{op}({sample.described}) [{', '.join(given)}: {'; '.join(lines)}]"
        each_call = [[each[call] for each in specs] for call in range(len(calls))]
        seen = observe and (lambda result, *_: observe(*result))
        return bundles.Part(label, scope["program"], each_call, weights, seen)  # type: ignore[arg-type]


def bundle(
    op_name: str,
    rules: Rules,
    family: Family,
    observer_for: Callable[[str, Sample], bundles.Observer | None],
    case_id: str,
    device: torch.device,
    training: bool = False,
) -> Case:
    """One case for an op. Each program has its own seed, so a change to one moves no other."""
    parts = {}
    for number in range(rules.programs):
        random = Random(f"{op_name}/{number}/{family.dtypes[0]}/{training}")
        draw = _Draw(op_name, rules, family, training, observer_for, random)
        for part in (draw.part() for _ in range(_ATTEMPTS)):
            # The CPU goes first. It raises an error for a value that would poison a GPU.
            if part and bundles.is_accepted(part, _CPU, training):
                if device == _CPU or bundles.is_accepted(part, device, training):
                    parts[part.label] = part
                break
    if not parts:
        raise unittest.SkipTest(f"eager runs none of its programs on {device.type}")
    return bundles.case_of(case_id, [*parts.values()], training)


def _is_same(first: Sample, second: Sample) -> bool:
    return first.op is second.op and first.described == second.described


def _has_a_view(result: Any, bases: list[torch.Tensor]) -> bool:
    return any(is_alias(x, base) for x in tensors_in(result) for base in bases)


def _is_sound(sample: Sample) -> bool:
    """Whether it has one right result. One that is not finite shows an invalid argument."""
    with torch.random.fork_rng([]):
        before = torch.get_rng_state()
        # Float64 goes first. Its kernels check their arguments, where a faster one may crash.
        wide = sample.mapped(lambda x: x.double() if x.is_floating_point() else x)
        found = results(wide) and results(sample)
        is_random = not torch.equal(before, torch.get_rng_state())
    return bool(found) and not is_random and all(x.isfinite().all() for x in found)


def _is_traced_right(sample: Sample) -> bool:
    """For a few arguments PyTorch traces another shape than it computes. No backend can know."""
    traced = result_shapes(*sample.as_function(_CPU, copying=True))
    return traced == [x.shape for x in results(sample)]


def _runs(function: Callable[..., Any], given: list[torch.Tensor], is_special: bool) -> bool:
    try:
        found = function(*given)
    except (RuntimeError, IndexError, ValueError):
        return False
    return is_special or all(x.isfinite().all() for x in tensors_in(found))


def _is_data(x: torch.Tensor, family: Family) -> bool:
    """Not an index or a mask, as far as its dtype tells."""
    return x.is_floating_point() or (family.source != "float32" and x.dtype != torch.int64)


def _with_values(x: torch.Tensor, kind: str | float, family: Family) -> torch.Tensor:
    if kind == "own" or not _is_data(x, family):
        return x
    if x.dtype == torch.bool:
        return ~x if isinstance(kind, float) else x | (kind == "ties")
    if not x.is_floating_point():
        most = min(torch.iinfo(x.dtype).max, 2**27)
        return x // 4 if kind == "ties" else x * (most // 10) if isinstance(kind, float) else -x
    if not isinstance(kind, str):
        return x * kind
    if kind == "ties":
        return (x / 2).round() + 0.0  # without -0.0, whose sign `relu` need not keep
    return -x if kind == "negated" else operands.FLOAT_VALUES[kind](x)


def _described(name: str, x: torch.Tensor, how: str | None) -> str:
    words = [name, str(x.dtype).removeprefix("torch."), str([*x.shape]), how]
    return " ".join(filter(None, words))
