"""The `refcompiler` command. It exits with 0, with 1 for a finding, or with 2 for bad input."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import refcompiler
from refcompiler.cli import doctor, models, reports, suites
from refcompiler.errors import RefCompilerError
from refcompiler.testing.runner.isolation import WorkerError


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] and words[0] in suites.SUITES:  # pytest parses the remaining arguments
        return suites.run(words[0], words[1:])
    options = _parser().parse_args(words)
    prefix = f"refcompiler {options.command}:"
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(
                prefix, "warning:", text, file=sys.stderr
            )
            status = options.run(options) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as with `| head`. Python would try to flush stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (RefCompilerError, WorkerError, OSError) as error:
        print(prefix, error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="refcompiler", description=__doc__)
    parser.add_argument("--version", action="version", version=refcompiler.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(run: Callable[[Any], int | None]) -> Any:
        """Add a subcommand with `run`'s name and docstring, and return its `add_argument`."""
        name = run.__name__.strip("_")
        subparser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    for name, summary in suites.SUITES.items():
        subparsers.add_parser(name, help=summary)
    reports.declare(command)
    models.declare(command)
    command(doctor.doctor)
    return parser
