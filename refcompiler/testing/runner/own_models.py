"""Makes cases of a user's model, which is given as `module:factory` or as a `.pt2` file."""

import copy
import dataclasses
import functools
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from refcompiler.errors import OptionError, first_line
from refcompiler.testing.cases import Case, Cases
from refcompiler.testing.runner import exported, importing
from refcompiler.torch_compat import pytree

_COMPARABLE = (torch.Tensor, int, float, str, type(None))


@dataclasses.dataclass(frozen=True)
class _OwnCase(Case):
    """A case whose weights, dtypes and first arguments are exactly the user's."""

    varies_ids: bool = True

    def build(self, device: torch.device) -> nn.Module:
        if isinstance(self.model, ExportedProgram):
            return exported.Unlifted(self.model, device)
        if isinstance(self.model, nn.Module):
            return copy.deepcopy(self.model).eval().to(device)
        return super().build(device)

    def calls(self, *args: Any, **kwargs: Any) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Later calls have other values, or a backend that repeats its first result would pass."""
        calls = super().calls(*args, **kwargs)
        generator = torch.Generator().manual_seed(self.seed)
        for index, call in enumerate(calls[1:], 1):
            vary = functools.partial(self._varied, shift=index, generator=generator)
            calls[index] = pytree.tree_map_only(torch.Tensor, vary, call)
        return calls

    def _varied(self, x: torch.Tensor, shift: int, generator: torch.Generator) -> torch.Tensor:
        values = x.detach().cpu()
        if not x.dim() or ((values == 0) | (values == 1)).all():  # a setting or a mask
            return x
        if x.is_floating_point() and not torch.equal(values, values.round()):
            # This keeps signs and zeros, and a probability stays one.
            values = values * torch.empty(x.shape).uniform_(0.75, 1, generator=generator)
        elif self.varies_ids and not x.is_floating_point():
            values = values.roll(shift, -1)  # the same ids in another order
        return torch.empty_like(x).copy_(values)


def is_model(word: str) -> bool:
    """Whether a word of a command line names a model, rather than tests."""
    is_factory = re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", word) and not Path(word).exists()
    return bool(is_factory) or word.endswith(".pt2")


def name_of(source: str) -> str:
    """The model's name in case ids."""
    return re.sub(r"[^\w.+=,-]", "_", Path(source).name.replace(":", ".").replace(".py.", "."))


@functools.cache
def cases_of(source: str, folder: str) -> Cases:
    """The model at its example's shapes and, if it has any, over its ranges.

    `source` is relative to `folder`. Raises `OptionError` unless the oracle can judge the model.
    """
    cases, name = Cases("model"), name_of(source)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # so that each process makes the same weights
        model, args, kwargs = _parts(source, _load(source, Path(folder)))
        with torch.no_grad():
            case = _tried(source, _OwnCase(f"model/{name}", model, args, kwargs, tier="quick"))
            ranged = exported.ranged_inputs(model) if isinstance(model, ExportedProgram) else None
            cases.defer(name, lambda *_: case, case.tier)
            if ranged:
                whole = dataclasses.replace(
                    case, id=f"{case.id}/dynamic", args=ranged[0], kwargs=ranged[1]
                )
                whole = _tried(source, whole)
                cases.defer(f"{name}/dynamic", lambda *_: whole, case.tier)
    return cases


def _load(source: str, folder: Path) -> Any:
    place, _, attribute = source.rpartition(":")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    if source.endswith(".pt2"):
        if not (folder / source).is_file():
            raise OptionError(f"there is no file {source}")
        return exported.read(folder / source)
    if place.endswith(".py") and not (folder / place).is_file():
        raise OptionError(f"there is no file {place}")

    def find() -> Any:
        if not place.endswith(".py"):
            return pkgutil.resolve_name(source)
        module = importing.import_file((folder / place).resolve())
        return functools.reduce(getattr, attribute.split("."), module)

    factory = _blaming(f"cannot import {source}", find)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise OptionError(
            f"{source} is a {type(factory).__name__}, not a function that returns (model, args)"
        )
    return _blaming(f"calling {source}() failed", factory)


def _parts(source: str, made: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    match made:
        case ExportedProgram(example_inputs=None):
            raise OptionError(f"{source} was saved without example inputs")
        case ExportedProgram(example_inputs=(args, kwargs)):
            return made, args, kwargs
        case (model, tuple() | list() as args) if callable(model):
            return model, tuple(args), {}
        case (model, tuple() | list() as args, dict() as kwargs) if callable(model):
            return model, tuple(args), kwargs
    kinds = [type(x).__name__ for x in (made if isinstance(made, tuple) else [made])]
    raise OptionError(
        f"{source} returned {', '.join(kinds)}; expected (model, args), (model, args, kwargs) "
        "or an ExportedProgram, where args is a tuple and kwargs a dict"
    )


def _tried(source: str, case: _OwnCase) -> _OwnCase:
    """Run the case in eager, so that a fault of the model is never blamed on a backend."""
    weights = case.model.state_dict() if isinstance(case.model, nn.Module) else {}
    held = [getattr(x, "example", x) for x in (*case.leaves, *weights.values())]
    device = next((x.device for x in held if torch.is_tensor(x) and not x.is_cpu), None)
    device = device or torch.device("cpu")

    def run(case: _OwnCase, count: int | None = None, seed: int = 0) -> list[Any]:
        module, calls = case.build(device), case.calls(device, count)
        torch.manual_seed(seed)
        return pytree.tree_leaves([module(*args, **kwargs) for args, kwargs in calls])

    outputs = _blaming(f"{source} fails in eager on its example inputs", lambda: run(case, 1))
    if others := {type(x).__name__ for x in outputs if not isinstance(x, _COMPARABLE)}:
        raise OptionError(f"{source} gives a value of type {min(others)}, which cannot be compared")
    if not any(map(torch.is_tensor, outputs)):
        raise OptionError(f"{source} gives no tensor to compare")
    if not _same(outputs, run(case, 1, seed=1)) and _same(outputs, run(case, 1)):
        raise OptionError(f"{source} draws random numbers, so no two runs agree. Is dropout on?")
    try:
        run(case)
    except Exception:  # some integers have an order, such as offsets
        case = dataclasses.replace(case, varies_ids=False)
        _blaming(f"{source} fails in eager on other values or sizes", lambda: run(case))
    return case


def _same(left: list[Any], right: list[Any]) -> bool:
    tensors = [[x for x in side if torch.is_tensor(x)] for side in (left, right)]
    try:
        torch.testing.assert_close(*tensors, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def _blaming(what: str, action: Callable[[], Any]) -> Any:
    try:
        return action()
    except (Exception, SystemExit) as error:
        raise OptionError(f"{what}: {first_line(error)}") from error
