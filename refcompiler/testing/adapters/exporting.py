"""The base class for a compiler that takes a `torch.export` program."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from refcompiler.errors import first_line
from refcompiler.testing.adapters.base import EXPORT, Adapter, Compiled, Placement, Request
from refcompiler.testing.adapters.pure_program import PureProgram, tensor_ops
from refcompiler.testing.outcomes import Refused
from refcompiler.testing.progress import stage


class ExportBackend(Adapter):
    """Exports each model, and leaves the compiler a function from tensors to tensors.

    A subclass implements `compile_program`. If it sets `reports_segments` and gives no placement,
    the whole program counts as one segment.
    """

    doors = (EXPORT,)

    def decompositions(self) -> Mapping[Any, Callable[..., Any]]:
        """The table for `run_decompositions`. `torch.export.default_decompositions()` is one."""
        return {}

    def compile_program(
        self, program: ExportedProgram
    ) -> Callable[..., Sequence[torch.Tensor]] | Compiled:
        """Return a function that takes and returns the program's tensors, as `program.module()`.

        The program mutates nothing. To report a placement, wrap the function in `Compiled`.
        """
        raise NotImplementedError

    def compile(self, request: Request) -> Compiled:
        if request.training:
            raise Refused(f"{self.name} is for inference only")
        table = self.decompositions()
        with _blaming_export("capture it"):
            pure = PureProgram(request, table)
        ops = list(tensor_ops(pure.program.graph_module))  # before the compiler edits the graph
        whole = Placement(1, [ops] if ops else [], {}) if self.reports_segments else Placement(1)
        with stage("compile"):
            built = self.compile_program(pure.program)
        compiled = built if isinstance(built, Compiled) else Compiled(built, lambda: whole)

        def run(*args: Any, **kwargs: Any) -> Any:
            with _blaming_export("serve this call"):
                inputs, sizes = pure.inputs(args, kwargs)
            return pure.finish(inputs, sizes, compiled.run(*pure.as_traced(inputs)))

        return Compiled(run, compiled.placement)


@contextlib.contextmanager
def _blaming_export(task: str) -> Iterator[None]:
    """The compiler has no part in what fails here, so the case is `unsupported`, not an `error`."""
    with stage("export"):
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Refused(f"torch.export cannot {task}: {first_line(error)}") from error
