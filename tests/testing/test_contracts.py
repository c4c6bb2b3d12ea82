"""A contract cleans up after itself, since the next case runs in the same process."""

import pytest
import torch

from refcompiler.testing import Adapter, Contract
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner.execution import run_contract


@pytest.mark.parametrize("failing", [None, "test", "tearDown", "cleanup"])
def test_each_step_runs_once_whichever_fails(failing):
    steps = []

    class Steps(Contract):
        def step(self, name):
            steps.append(name)
            self.assertNotEqual(name, failing)

        def test(self):
            self.addCleanup(self.step, "cleanup")
            self.step("test")

        def tearDown(self):
            self.step("tearDown")

    result = run_contract(Steps("test"), Adapter(), torch.device("cpu"))
    assert result.outcome is (Outcome.WRONG if failing else Outcome.PASSED)
    assert steps == ["test", "tearDown", "cleanup"]
