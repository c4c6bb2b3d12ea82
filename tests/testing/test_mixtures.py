"""Mixtures are the same in every run, change what they promise to, and have one right result."""

import re
from random import Random

import pytest
import torch

from conformance.ops import test_mixtures
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.sweeps import mixtures, mutations, neighbours
from refcompiler.testing.sweeps.mixtures import Rules

CPU = torch.device("cpu")


def run(op, count, family="float32"):
    """Eager's results on the first call, by the text of their programs."""
    case = mixtures.bundle(
        op, Rules(count), test_mixtures.FAMILIES[family], lambda *_: None, "id", CPU
    )
    [(args, _)] = case.calls(CPU, count=1)
    return case.build(CPU)(*args)


def test_a_program_depends_on_neither_the_count_nor_the_global_seed():
    few = run("addmm", 6)
    torch.manual_seed(1234)
    more = run("addmm", 9)
    assert len(more) > len(few)
    torch.testing.assert_close({text: more[text] for text in few}, few, rtol=0, atol=0)


@pytest.mark.parametrize("change", ["transposed", "weight", "addmm_", r"x\d = ", r"return y[^\]]"])
def test_each_kind_of_change_is_made(change):
    assert any(re.search(change, text) for text in run("addmm", 40))


def test_a_family_keeps_to_its_dtypes():
    found = set(re.findall(r"x0 (\w+) \[", " ".join(run("flip", 20, "half"))))
    assert found == {"float16", "bfloat16"}


def test_no_program_draws_random_numbers():
    """A backend may have a generator of its own. Some of OpInfo's samples have dropout."""
    texts = " ".join(run("nn.functional.scaled_dot_product_attention", 12))
    rates = [float(rate) for rate in re.findall(r"dropout_p=([\d.]+)", texts)]
    assert len(rates) > 6
    assert set(rates) <= {0, 1}


def test_a_probability_stays_positive():
    sample = Sample(torch.dropout, (torch.ones(3), 0.0, False), {})
    changed = {mutations.with_other_numbers(sample, Random(seed)).args[1] for seed in range(200)}
    assert len(changed) > 4
    assert min(changed) == 0


@pytest.mark.parametrize("producer", neighbours.KEEP_VALUES, ids=lambda x: x.source)
def test_a_producer_gives_the_op_its_sample(producer):
    """Otherwise an index could leave its range, and a boundary its order."""
    wanted = torch.randn(2, 3, 4)
    scope = {"torch": torch, "F": torch.nn.functional, "x": producer.undo(wanted)}
    assert torch.equal(eval(producer.source.format(x="x", shape=[2, 3, 4]), scope), wanted)
