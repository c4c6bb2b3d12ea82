"""Writes a program as a script that needs only torch and the backend, and reads one back."""

import ast
import dataclasses
import io
import re
import runpy
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from refcompiler.files import replace_file
from refcompiler.testing.adapters import EXPORT
from refcompiler.testing.adapters.literals import literal
from refcompiler.testing.cases import Case, Guarded, Random
from refcompiler.testing.outcomes import Result
from refcompiler.testing.requirements import ALIASING
from refcompiler.testing.runner.target import Target
from refcompiler.testing.shrinking.program import Program
from refcompiler.torch_compat import pytree

_INLINE_ELEMENTS = 2000  # with more elements, the tensors go in a .pt file beside the script
_UNMEASURED_TOLERANCE = 0.01

_SCRIPT = '''\
"""A compiler backend and eager PyTorch disagree on this model.

The script fails for as long as they do.
"""

{notes}

import torch
{imports}
DEVICE = {device}  # where eager runs
BACKEND_DEVICE = {backend_device}
OPTIONS = {options}
TOLERANCE = {tolerance:.3g}  # for floats, relative to each element and to the result's RMS
DYNAMIC = {dynamic}  # for each argument, the ranges of its dynamic dimensions


class Model(torch.nn.Module):
{weights}    def forward({parameters}):
{body}


def calls():
    return {calls}


def compiled(model, args):
{compile}


def dynamic_shapes(args):
    sizes = [{{dim: torch.export.Dim.AUTO(min=low, max=high) for dim, (low, high) in dims.items()}}
             for dims in DYNAMIC]
    return [dims or None for dims in sizes] if any(sizes) else None


def on(device, args):
    return tuple(x.to(device) if torch.is_tensor(x) else x for x in args)


def run(function, device):
    """Every output and argument, read after the last call."""
    results = []
    for args in calls():
        args = on(device, args)
        for x, dims in zip(args, DYNAMIC):
            for dim in dims:
                torch._dynamo.maybe_mark_dynamic(x, dim)
        results += torch.utils._pytree.tree_leaves([function(*args), args])
    return results


def sharing(values):
    memory = [x.untyped_storage().data_ptr() for x in values if torch.is_tensor(x) and x.numel()]
    return [memory.index(address) for address in memory]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    torch._dynamo.config.allow_rnn = True
    expected = run(Model().eval(), DEVICE)
    model = compiled(Model().eval().to(BACKEND_DEVICE), on(BACKEND_DEVICE, calls()[0]))
    actual = run(model, BACKEND_DEVICE)
    assert len(actual) == len(expected), f"{{len(actual)}} results, not {{len(expected)}}"
    for got, wanted in zip(actual if DEVICE == BACKEND_DEVICE else on(DEVICE, actual), expected):
        got, wanted = torch.as_tensor(got), torch.as_tensor(wanted)
        rtol = TOLERANCE if wanted.is_floating_point() and wanted.numel() else 0
        atol = rtol and rtol * wanted.double().nan_to_num(0, 0, 0).square().mean().sqrt().item()
        message = f"got {{got}}, but eager gives {{wanted}}\\n"
        torch.testing.assert_close(
            got, wanted, rtol=rtol, atol=atol, equal_nan=True, msg=lambda why: message + why
        )
    if {aliasing}:  # whether the backend claims to share memory as eager does
        assert sharing(actual) == sharing(expected), "the results share memory unlike eager's"
    print("The backend agrees with eager.")
'''


@dataclasses.dataclass(frozen=True)
class Setting:
    """How a program is to be compiled."""

    target: Target
    frontend: str
    options: Mapping[str, Any]
    origin: str  # the case or the seed that it came from


def write(path: Path, program: Program, setting: Setting, result: Result | None = None) -> None:
    names = _short_names(program)
    calls = [tuple(call.values()) for call in program.calls]
    weights = {names[name]: value for name, value in program.weights.items()}
    tensors = list(filter(torch.is_tensor, pytree.tree_leaves([calls, weights])))
    if sum(x.untyped_storage().nbytes() // x.itemsize for x in tensors) <= _INLINE_ELEMENTS:
        call_source = "[\n" + "".join(f"        {literal(call)},\n" for call in calls) + "    ]"
        weight_source = literal(weights)
    else:
        torch.save({"calls": calls, "weights": weights}, stored := io.BytesIO())
        replace_file(path.with_suffix(".pt"), stored.getvalue())
        load = 'torch.load(__file__.rpartition(".")[0] + ".pt", DEVICE, weights_only=True)'
        call_source, weight_source = f'{load}["calls"]', f'{load}["weights"]'
    body = [f"{name} = self.{name}" for name in weights]
    body += [f"{names[step.name]} = {_renamed(step.expression, names)}" for step in program.steps]
    body.append(f"return ({''.join(f'{names[name]},' for name in program.outputs)})")
    target, imports = setting.target, [*program.imports.values()]
    if target.reference_device != target.device and ":" in target.backend:
        imports.append(f"import {target.backend.partition(':')[0]}  # it may define the device")
    text = _SCRIPT.format(
        notes=_notes(setting, result),
        imports="".join(f"{statement}\n" for statement in imports),
        device=literal(str(target.reference_device)),
        backend_device=literal(str(target.device)),
        aliasing=ALIASING in target.adapter.claimed_profiles(),
        options=literal(setting.options),
        tolerance=_tolerance(result),
        dynamic=literal([_ranges(values) for values in zip(*calls, strict=True)]),
        weights=_WEIGHTS.format(weight_source) if weights else "",
        parameters=", ".join(["self", *(names[name] for name in program.calls[0])]),
        body=textwrap.indent("\n".join(body), " " * 8),
        calls=call_source,
        compile=textwrap.indent(_compile_source(setting), " " * 4),
    )
    replace_file(path, text.encode(errors="backslashreplace"))


_WEIGHTS = """\
    def __init__(self):
        super().__init__()
        for name, tensor in {}.items():
            self.register_buffer(name, tensor)

"""


def is_reproducer(path: Path) -> bool:
    return path.read_bytes().startswith(_SCRIPT.partition("\n")[0].encode())


def _short_names(program: Program) -> dict[str, str]:
    groups = {"x": program.calls[0], "w": program.weights, "t": [s.name for s in program.steps]}
    return {name: f"{kind}{i}" for kind, names in groups.items() for i, name in enumerate(names)}


def _renamed(expression: str, names: Mapping[str, str]) -> str:
    tree = ast.parse(expression)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return ast.unparse(tree)


def _ranges(values: tuple[Any, ...]) -> dict[int, tuple[int, int]]:
    """The dimensions of one argument that differ between calls."""
    shapes = [value.shape for value in values if isinstance(value, torch.Tensor)]
    sizes = enumerate(zip(*shapes, strict=False))
    return {dim: (min(each), max(each)) for dim, each in sizes if len(set(each)) > 1}


def _notes(setting: Setting, result: Result | None) -> str:
    lines = [f"From {setting.origin}", str(setting.target)]
    if result is not None:
        lines += ["", *f"{result.outcome.value}: {result.message}".split("\n\n")[0].split("\n")[:8]]
    # Blank out control characters, so that a backend's message cannot break out of the comment.
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in lines)
    return "\n".join(f"# {line}".rstrip() for line in printable)


def _tolerance(result: Result | None) -> float:
    """The script's tolerance, chosen between the oracle's bound and the error that was seen.

    It must exceed the bound because the script compares with eager, not with float64.
    """
    if result is None or result.error is None or not result.bound:
        return _UNMEASURED_TOLERANCE
    excess = result.error / result.bound
    return result.bound * (min(excess**0.5, 4) if excess > 1 else 4)


def _compile_source(setting: Setting) -> str:
    target = setting.target
    try:
        source = target.adapter.script(setting.frontend, setting.options)
    except NotImplementedError:
        given = literal(target.adapter.backend_options)
        return (
            "from refcompiler.testing import adapters  # this adapter has no `script`\n\n"
            f"adapter = adapters.load({target.backend!r}, {given})\n"
            f"request = adapters.Request({setting.frontend!r}, model, args, {{}},"
            " options=OPTIONS)\n"
            "return adapter.compile(request).run"
        )
    export = "model = torch.export.export(model, args, dynamic_shapes=dynamic_shapes(args))\n"
    return export * (setting.frontend == EXPORT) + source


@dataclasses.dataclass(frozen=True)
class _ScriptCase(Case):
    draw: Callable[[], list[tuple[Any, ...]]] = list

    def build(self, device: torch.device) -> nn.Module:
        return self.model().eval()  # type: ignore[operator]

    def calls(
        self, device: torch.device, count: int | None = None
    ) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        return [(args, {}) for args in self.draw()[:count]]


def case_in(path: Path) -> Case:
    """Load a script's model and calls as a case. This executes the script's top-level code."""
    script = runpy.run_path(str(path), run_name=re.sub(r"\W", "_", path.stem))

    def spec(value: Any, ranges: Mapping[int, tuple[int, int]]) -> Any:
        if not ranges:
            return value
        sizes = [
            Guarded(ranges[dim][0], size, ranges[dim][1]) if dim in ranges else size
            for dim, size in enumerate(value.shape)
        ]
        return Random(*sizes, dtype=value.dtype)

    args = list(map(spec, script["calls"]()[0], script["DYNAMIC"]))
    return _ScriptCase(
        "script",
        script["Model"],
        args,
        options=script["OPTIONS"],
        may_fall_back=True,
        draw=script["calls"],
    )
