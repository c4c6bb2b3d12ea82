"""Gives the fuzzer the suite's fusion patterns, to start a random graph with."""

import ast
import functools
import random

import torch

from refcompiler.testing.adapters.literals import literal
from refcompiler.testing.runner import catalog
from refcompiler.testing.shrinking.program import Step
from refcompiler.testing.templates import bundles, parsing, programs

_CPU = torch.device("cpu")


def definitions(device: torch.device) -> dict[str, str]:
    """The statement that defines each global name that a step may read."""
    constants = {**programs.CONSTANTS, "device": str(device)}
    return {
        "F": "import torch.nn.functional as F",
        **{name: f"{name} = {literal(value)}" for name, value in constants.items()},
    }


class Pattern:
    """One variant of a template, as steps."""

    def __init__(self, program: programs.Program) -> None:
        self._program = program
        *assignments, last = program.statements
        named = [(x.targets[0].id, x.value) for x in assignments]  # type: ignore[attr-defined]
        named.append(("result", last.value))  # type: ignore[attr-defined]
        self.steps = [Step(name, ast.unparse(value)) for name, value in named]

    def arguments(self, generator: torch.Generator) -> dict[str, torch.Tensor]:
        program = self._program
        names = [name for index, name in enumerate(program.names) if not program.is_weight(index)]
        specs = zip(names, program.arguments(0, "normal"), strict=True)
        return {name: spec.draw("opt", generator, _CPU) for name, spec in specs}

    def weights(self, generator: torch.Generator) -> dict[str, torch.Tensor]:
        program = self._program
        return {
            name: program.operands[index].weight(generator).to(program.setting.dtype)
            for index, name in enumerate(program.names)
            if program.is_weight(index)
        }


def draw(source: random.Random, dtype: torch.dtype) -> Pattern | None:
    """A random pattern or near miss; None if the one drawn does not suit the dtype."""
    template, variants = source.choice(_variants())
    program = programs.Program(source.choice(variants), programs.Setting(dtype), _CPU)
    suits = dtype.is_floating_point or "integers" in template.flags
    return (
        Pattern(program)
        if suits and not bundles.why_left_out(program, bundles.Axis(), _CPU)
        else None
    )


@functools.cache
def _variants() -> list[tuple[parsing.Template, list[parsing.Variant]]]:
    templates = parsing.read(catalog.suite_folder() / "fusions" / "templates")
    return [
        (template, variants)
        for template in templates
        if "float32_only" not in template.flags
        and (variants := list(filter(_is_steps, template.variants())))
    ]


def _is_steps(variant: parsing.Variant) -> bool:
    """Whether each statement but the last gives one name a value."""
    targets = [getattr(statement, "targets", [None])[0] for statement in variant.statements[:-1]]
    return all(isinstance(x, ast.Name) for x in targets)
