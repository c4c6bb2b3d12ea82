"""The commands `compile`, `explain` and `profile`."""

import argparse
import contextlib
import io
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import refcompiler
from refcompiler.cli import diagram
from refcompiler.errors import OptionError
from refcompiler.files import refuse_special, replace_file
from refcompiler.ir import symbols
from refcompiler.options.settings import Settings
from refcompiler.storage import container
from refcompiler.testing.adapters.backend_options import parse_options
from refcompiler.testing.runner import exported
from refcompiler.torch_compat import pytree

_PT2 = "a .pt2 from torch.export.save, which can run code as it loads"


def declare(command: Callable[..., Any]) -> None:
    compiling, explaining, profiling = map(command, (_compile, _explain, _profile))
    compiling("model", type=Path, help=_PT2)
    compiling("-o", "--output", type=Path, required=True, help="the file to write")
    compiling("--engine", action="store_true", help="write a plain TensorRT engine, not a module")
    explaining("--picture", type=Path, metavar="PATH.svg", help="also draw the segments")
    profiling("--runs", type=int, default=10, help="how many runs to average (default: 10)")
    for add in (explaining, profiling):
        add("model", type=Path, help=f"a saved module, or {_PT2}")
        add(
            "--trust",
            action="append",
            default=[],
            metavar="NAMESPACE",
            help="custom ops that a saved module may call",
        )
    for add in (compiling, explaining, profiling):
        add(
            "--option",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="an option of refcompiler.compile; may be given several times",
        )


def _compile(options: argparse.Namespace) -> None:
    """Compile an exported program, and save the module for refcompiler.load."""
    refuse_special(options.output)
    if options.output.is_dir() or _is_archive(options.output):
        raise OptionError(f"{options.output} is a folder or a PyTorch archive; choose another -o")
    settings = _settings(options)
    if options.engine:
        convert = refcompiler.dynamo.convert_exported_program_to_serialized_trt_engine
        with _progress():
            replace_file(options.output, convert(_exported(options.model), **settings))
        print(f"Wrote {options.output}: a plain engine")
        return
    with _progress():
        compiled = refcompiler.compile(_exported(options.model), **settings)
    refcompiler.save(compiled, options.output)
    print(f"Wrote {options.output}: {refcompiler.explain(compiled).splitlines()[1]}")


def _explain(options: argparse.Namespace) -> None:
    """Show the segments, each op left to PyTorch with its reason, and the precisions."""
    if options.picture and options.picture.suffix != ".svg":
        raise OptionError(f"the picture {options.picture} must end in .svg")
    settings = _settings(options)
    with _progress():
        if _is_archive(options.model):
            module = _explained(options, settings)
        else:
            module = _saved(options, settings)
    print(refcompiler.explain(module))
    if options.picture:
        replace_file(options.picture, diagram.draw(module))
        print(f"Wrote {options.picture}")


def _profile(options: argparse.Namespace) -> None:
    """Show the GPU time of each layer and source line, at the model's opt shapes."""
    settings, examples = _settings(options), None
    module: Any
    with _progress():
        if _is_archive(options.model):
            program = _exported(options.model)
            module, examples = refcompiler.compile(program, **settings), program.example_inputs
        else:
            module = _saved(options, settings)
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(module.device), examples or _zeros(module)
    )
    print(refcompiler.profile(module, args, kwarg_inputs=kwargs, runs=options.runs))


def _zeros(module: Any) -> Any:
    """Arguments for a module that has no examples. Zero is a valid index, too."""
    signature, leaves = module.convention.signature, []
    for spec in signature.specs:
        sizes = symbols.profile(spec.sizes, signature.ranges)[1]
        number = sizes[0] if sizes else spec.fixed
        leaves.append(torch.zeros(sizes, dtype=spec.dtype) if spec.dtype else number)
    return module.convention.call.spec.unflatten(leaves)


def _explained(options: argparse.Namespace, settings: dict[str, Any]) -> Any:
    """Compile for `explain`: a dry run, unless an option has to measure real engines."""
    searches = settings.get("placement") == "measured" or settings.get("autocast_tolerance")
    with contextlib.redirect_stdout(io.StringIO()):  # a dry run prints part of the same report
        return refcompiler.compile(_exported(options.model), **{"dryrun": not searches, **settings})


def _saved(options: argparse.Namespace, settings: dict[str, Any]) -> Any:
    if fixed := settings.keys() - {"device"}:
        raise OptionError(f"a saved module's {', '.join(sorted(fixed))} cannot be changed")
    return refcompiler.load(options.model, trusted_ops=options.trust, **settings)


def _is_archive(path: Path) -> bool:
    return path.exists() and container.is_archive(path)


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    settings = parse_options(options.option, "--option")
    Settings.from_options(settings)  # to refuse a bad one before the model is read
    return settings


def _exported(path: Path) -> torch.export.ExportedProgram:
    logging.getLogger(__name__).info("reading %s", path)
    return exported.read(path)


@contextlib.contextmanager
def _progress() -> Iterator[None]:
    """Show each step on standard error as it starts."""
    logger, handler = logging.getLogger("refcompiler"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
