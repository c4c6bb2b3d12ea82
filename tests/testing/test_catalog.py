"""Which tests of a `Contract` are cases, and their ids."""

import sys
import types

import pytest
import torch

from refcompiler.testing import adapters
from refcompiler.testing.runner import catalog
from refcompiler.testing.worker import run_job

SUITE = """
from refcompiler.testing.contracts import Contract

class Mixin:
    def test_mixed(self): pass

class Base(Contract):
    def test_even(self): self.assertEqual(self.size % 2, 0)

class Small(Base):
    area, size = "small", 2

class Large(Mixin, Base):
    area, size = "large", 9
    def test_own(self): pass

class Odd(Small):
    size = 3
    def test_added(self): pass

class Without(Large):
    area, test_even, test_own = "without", None, None
"""


def entries(source):
    module = types.ModuleType("mine")
    exec(source, vars(module))
    return module, [x for name in vars(module) for x in catalog.entries_of(module, name) or ()]


def test_inherited_tests_run_in_each_subclass_under_an_id_of_their_own(monkeypatch):
    module, found = entries(SUITE)
    monkeypatch.setitem(sys.modules, "mine", module)
    eager, cpu = adapters.load("eager", {}), torch.device("cpu")
    assert [(x.id, run_job(x.job, eager, cpu).outcome.value) for x in found] == [
        ("small/even", "passed"),
        ("large/even", "wrong"),
        ("large/mixed", "passed"),
        ("large/own", "passed"),
        ("small/Odd/even", "wrong"),
        ("small/added", "passed"),
        ("without/mixed", "passed"),
    ]


@pytest.mark.parametrize(
    ("header", "problem"),
    [("pass", "Lost has tests, but no `area`"), ("area, tier = 'a', 'fast'", "the tier 'fast'")],
)
def test_a_contract_that_could_never_run_is_refused(header, problem):
    with pytest.raises(ValueError, match=problem):
        entries(f"{SUITE}\nclass Lost(Base): {header}")
