"""`refcompiler compile` and `refcompiler explain`."""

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
from refcompiler.options.settings import Settings
from refcompiler.storage import container
from refcompiler.testing.adapters.backend_options import parse_options
from refcompiler.testing.runner import exported

_PT2 = "a .pt2 from torch.export.save, which can run code as it loads"


def declare(command: Callable[..., Any]) -> None:
    compiling, explaining = command(_compile), command(_explain)
    compiling("model", type=Path, help=_PT2)
    compiling("-o", "--output", type=Path, required=True, help="the module to write")
    explaining("model", type=Path, help=f"a saved module, or {_PT2}")
    explaining("--picture", type=Path, metavar="PATH.svg", help="also draw the segments")
    explaining(
        "--trust",
        action="append",
        default=[],
        metavar="NAMESPACE",
        help="custom ops that a saved module may call",
    )
    for add in (compiling, explaining):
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
