"""Converters keep to what TensorRT's documentation allows, and to half precision's range."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from refcompiler.conversion import library
from refcompiler.conversion.network import Network
from refcompiler.runtime.simulator import layers

from ..models import DEVICE, build, ranged


@pytest.fixture
def added(monkeypatch):
    """The kind and the arguments of each layer that is added."""
    calls, add = [], Network.add
    monkeypatch.setattr(Network, "add", lambda net, *a, **k: calls.append(a) or add(net, *a, **k))
    return calls


def test_integers_are_negated_without_the_unary_layer(added):
    x = torch.tensor([3, 0, -(2**40), -(2**63)], device=DEVICE)
    assert torch.equal(build(torch.neg, x)(x), -x)
    assert "unary" not in [kind for kind, *_ in added]


def test_topk_ranks_along_one_of_the_last_four_dimensions(added):
    def model(x):
        return [*x.topk(2, 0), *x.sort(1)]

    x = torch.randn(3, 4, 1, 2, 1, 5, device=DEVICE)
    torch.testing.assert_close(build(model, x)(x), model(x), rtol=0, atol=0)
    assert {call[-1] for call in added if call[0] == "topk"} == {1 << 5}


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.int64, False)])
def test_a_sort_is_stable_even_if_the_layer_is_not(dtype, dynamic, monkeypatch):
    def last_first(layer):
        stable, dim = layers.topk(layer), layer.axes.bit_length() - 1

        def compute(x, *k):
            values, places = stable(x.flip(dim), *k)
            return values, x.shape[dim] - 1 - places

        return compute

    def model(x):
        return [x.sort(dim=0, descending=down, stable=True) for down in (False, True)]

    unstable = dataclasses.replace(layers.LAYERS["TOPK"], prepare=last_first)
    monkeypatch.setitem(layers.LAYERS, "TOPK", unstable)
    monkeypatch.setattr(library.load(DEVICE == "cuda"), "has_stable_topk", False)
    pool = [1, 2, 3] + [math.nan, math.inf, -math.inf] * dtype.is_floating_point
    x = torch.tensor(pool, dtype=dtype)[torch.randint(len(pool), (20, 3))]
    compiled = build(model, ranged(2, 8, 32, 3, dtype=dtype) if dynamic else x.to(DEVICE))
    torch.testing.assert_close(compiled(x.to(DEVICE)), model(x), equal_nan=True, check_device=False)


def test_a_bad_negative_index_on_a_dynamic_axis_reads_zero():
    def model(x, i):
        return [F.embedding(i, x), x.index_select(0, i), x.gather(0, i[:, None]), x[i * 9]]

    indices = torch.tensor([0, -1], device=DEVICE)
    compiled = build(model, ranged(2, 4, 8, 1), indices.abs() * 0)
    results = compiled(torch.full((3, 1), 7.0, device=DEVICE), indices)
    assert [result.flatten().tolist() for result in results] == [[7, 0]] * 4


@pytest.mark.parametrize("is_constant", [False, True], ids=["input", "constant"])
@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [(torch.half, torch.half), (torch.bfloat16, torch.bfloat16), (torch.half, torch.float32)],
)
def test_attention_with_rows_masked_by_a_finite_number(dtype, mask_dtype, is_constant):
    # Every score is near -32, so that adding float16's least number overflows.
    q, k, v = (torch.randint(-1, 2, (1, 2, 16, 16)).to(dtype) for _ in range(3))
    q[..., 0], k[..., 0] = 16, -8
    least, mask = torch.finfo(mask_dtype).min, torch.zeros(16, 16, dtype=mask_dtype)
    mask[0], mask[1], mask[2, 4:], mask[3, :8], mask[3, 8:] = least, -1e4, least, least, -math.inf
    expected = F.scaled_dot_product_attention(*(x.float() for x in (q, k, v, mask))).to(dtype)
    q, k, v, mask = (x.to(DEVICE) for x in (q, k, v, mask))

    def model(q, k, v, given=mask):
        return F.scaled_dot_product_attention(q, k, v, given)

    args = (q, k, v) if is_constant else (q, k, v, mask)
    actual = build(model, *args, require_full_compilation=True)(*args)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=4 * torch.finfo(dtype).eps)
