"""The base class of unittest-style cases, for behaviour that a list of calls cannot check."""

import copy
import unittest
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from refcompiler.testing import unplugged
from refcompiler.testing.adapters import TORCH_COMPILE, Adapter, Compiled, Request
from refcompiler.testing.oracle.comparison import Oracle
from refcompiler.testing.oracle.records import record
from refcompiler.testing.oracle.references import moved
from refcompiler.testing.oracle.runs import tightening
from refcompiler.testing.outcomes import FellBack, Unclaimed, Wrong


class Contract(unittest.TestCase):
    """Each test method is the case `<area>/<name>`, isolated and reported like any other.

    Inherited tests count too. A class with no `area` is only a base for others.
    """

    failureException = Wrong
    area: str
    tier = "standard"
    requirement = "1.1"  # the one in docs/specification.md that its tests cite
    adapter: Adapter
    device: torch.device
    reference_device: torch.device | None = None  # where eager runs, if not on `device`

    def run(self, result: Any = None) -> Any:
        """Only pytest without the plugin calls this, and then nothing has set `adapter`."""
        return super().run(result) if hasattr(self, "adapter") else unplugged.fail()

    def require(self, claimed: object, what: str) -> None:
        """Skip the test unless the adapter claims the feature `what`."""
        if not claimed:
            raise Unclaimed(f"{self.adapter.name} does not claim {what}")

    def compile(
        self, module: nn.Module, *args: Any, door: str = TORCH_COMPILE, **options: Any
    ) -> Callable[..., Any]:
        if door not in self.adapter.doors:
            self.skipTest(f"{self.adapter.name} does not claim the {door} frontend")
        for name in options:
            self.require(self.adapter.honours(name), f"the option {name}")
        compiled = self.adapter.compile(Request(door, module, args, {}, options=options))
        self.addCleanup(_check_was_called, compiled)
        return compiled.run

    def assert_agrees(self, compiled: Callable[..., Any], module: nn.Module, *args: Any) -> None:
        """Check one call of `compiled` against `module`, in its current state, run in eager."""
        before, given = copy.deepcopy((module, args))  # the call may change both
        on_cpu = self.reference_device not in (None, self.device)
        if on_cpu:
            before, given = before.cpu(), moved(given, torch.device("cpu"))
        oracle = Oracle(
            lambda: copy.deepcopy(before),
            lambda: [(copy.deepcopy(given), {})],
            options=tightening(self.adapter.backend_options),
            tf32=self.adapter.tf32,
            half_accumulation=self.adapter.half_accumulation,
            profiles=self.adapter.claimed_profiles(),
        )
        oracle.check(0, record(compiled, (args, {}), on_cpu=on_cpu)[0])


def _check_was_called(compiled: Compiled) -> None:
    if compiled.placement().graphs == 0:
        raise FellBack("the backend was never called")
