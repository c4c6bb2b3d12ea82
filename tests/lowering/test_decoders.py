"""Grouped attention, and the weights that a decoder's engines share."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from refcompiler.runtime import weights

from ..models import DEVICE, assert_close_at_tf32, build, ranged

REPEATS = {
    "expand": lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(2, 6, -1, 16),
    "repeat_interleave": lambda x: x.repeat_interleave(3, 1),
    "tiled": lambda x: x.repeat(1, 3, 1, 1),
    "expanded in front": lambda x: x[:, None].expand(-1, 3, -1, -1, -1).reshape(2, 6, -1, 16),
}


@pytest.mark.parametrize(("rows", "length"), [(1, 512), (1, 520), (3, 512)])
@pytest.mark.parametrize("name", REPEATS)
def test_only_interleaved_heads_become_groups(name, rows, length):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, REPEATS[name](k), REPEATS[name](v), mask)

    q, k, v = (torch.randn(2, *x, 16, device=DEVICE) for x in [(6, rows), *[(2, length)] * 2])
    mask = torch.rand(2, 6, rows, length, device=DEVICE) < 0.1
    mask[0, 4] = False
    module = build(attend, q * 3, k, v, mask)
    [ops] = module.summary.segments.values()
    assert (sum(ops.values()) == 1) == (name in ("expand", "repeat_interleave"))
    assert_close_at_tf32(module(q * 3, k, v, mask), attend(q * 3, k, v, mask))


class Layer(nn.Module):
    def __init__(self, returns_keys=True):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64, device=DEVICE) for _ in range(4))
        self.returns_keys = returns_keys

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (2, 32)).transpose(1, 2) for f in (self.q, self.k, self.v))
        result = self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return (result, k, v) if self.returns_keys else result


def held(module):
    return {x.data_ptr() for x in vars(module.body).values() if torch.is_tensor(x)}


def test_modules_of_one_decoder_share_its_weights_but_not_with_the_model(tmp_path):
    model, x = Layer(), torch.randn(2, 5, 64, device=DEVICE)
    prefill, step = build(model, ranged(1, 2, 4, 5, 64)), build(model, x[:, :1])
    refcompiler.save(prefill, tmp_path / "prefill")
    loaded, wanted = refcompiler.load(tmp_path / "prefill"), model(x)
    assert held(prefill) == held(step) == held(loaded)
    assert len(held(step)) == 2
    model.out.weight.neg_()
    refcompiler.refit(prefill, model)
    assert len(held(prefill) & held(step)) == 1
    assert_close_at_tf32(prefill(x), model(x))
    assert_close_at_tf32(loaded(x), wanted)


@pytest.mark.parametrize(
    ("returns_keys", "option", "count"),
    [(False, None, 0), (False, True, 2), (True, False, 0)],
)
def test_the_option_decides_if_it_is_given(returns_keys, option, count):
    model, x = Layer(returns_keys), torch.randn(2, 5, 64, device=DEVICE)
    module = build(model, x, share_weights=option)
    assert len(held(module)) == count
    assert_close_at_tf32(module(x), model(x))


def test_merged_projections_that_are_returned_have_eagers_layout_in_pytorch_too():
    model, x = Layer(), torch.randn(2, 5, 64, device=DEVICE)
    got, wanted = build(model, x, min_block_size=99)(x), model(x)
    assert [each.stride() for each in got] == [each.stride() for each in wanted]


def test_weights_that_only_sum_alike_are_kept_apart():
    first = torch.tensor([[1.0, 0.0], [2.0, -0.0]])
    kept = [weights.own_copy(x, first.device) for x in (first, first.flip(0), first.abs(), first)]
    assert [x is kept[0] for x in kept] == [True, False, False, True]
    assert torch.equal(kept[1], first.flip(0))
