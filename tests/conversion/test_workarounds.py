"""Each workaround applies where its fault can arise, and only there."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import refcompiler
from refcompiler.conversion import builder, library
from refcompiler.conversion.workarounds import table
from refcompiler.runtime.segment import segments_of
from refcompiler.support import registry

from ..models import DEVICE, Function, assert_close_at_tf32, build, ranged
from ..runtime.test_simulator_against_engine import convolution, matmul, translated

generator = torch.Generator().manual_seed(0)
X, WEIGHT, BIAS, KERNEL = (
    torch.randn(shape, generator=generator) / 2
    for shape in ((2, 4, 6, 8), (8, 8), (8,), (4, 4, 1, 1))
)


@pytest.fixture
def layers(monkeypatch):
    """Converts a function of `X` without building it, and returns the kinds of its layers."""

    def layers(function, switched_off=()):
        found, rtx = [], library.load(False)
        with monkeypatch.context() as patch:
            patch.setattr(rtx, "workarounds", rtx.workarounds.keys() - set(switched_off))
            patch.setattr(builder, "build", lambda given, _: found.extend(given.net.producers))
            compiled = build(function, X, device="cpu", require_full_compilation=True)
        assert_close_at_tf32(compiled(X), function(X))
        return [producer.kind for producer in found]

    return layers


AT_RISK = {
    "implicit-broadcast": lambda x: x - x[..., :1],
    "short-reduction": lambda x: x.softmax(1),
    "short-matmul": lambda x: x[..., :4] @ WEIGHT[:4],
    "negated-zero": lambda x: x * -torch.zeros_like(x),
    "sigmoid-tail": lambda x: x.sigmoid(),
    "matmul-with-vector": lambda x: x[0, 0] @ x[0, 0, 0],
    "matmul-of-one-term": lambda x: x[..., :1] @ x[..., :1, :],
    "matmul-with-itself": lambda x: x[..., :6] + (y := x[..., :6] * 2) @ y.mT,
    "padded-matmul": lambda x: x[..., :5].cos() @ WEIGHT[:5],
    "constant-mask": lambda x: (x > 0) & False,
    "quotient-with-itself": lambda x: (y := x.int() + 9) / y,
    "batch-taken-for-bias": lambda x: F.conv2d(x, KERNEL) + BIAS[:2].view(2, 1, 1, 1),
    "merged-poolings": lambda x: [F.avg_pool2d(x, 3, 2, 1, False, flag) for flag in (True, False)],
    "strided-slice": lambda x: x.sum(1, True).tanh()[..., ::2],
    "shared-gather": lambda x: [y := x.roll(1, 2), y.mT.flatten()],
    "image-concatenation": lambda x: torch.cat([F.conv2d(x, KERNEL), x], 3),
    "lost-bias": lambda x: F.linear(x, WEIGHT, BIAS).relu().mT * 3,
    "lost-second-cast": lambda x: F.linear(x, WEIGHT).half().flatten().float(),
    "lost-first-cast": lambda x: (x > 0).int().half().float(),
    "integers-after-matmul": lambda x: (x.sign() @ WEIGHT.sign()).int() + 2**24,
    "scaled-dot-product": lambda x: x[..., :1, :] @ x[..., 1:2, :].mT * 2,
    "added-too-soon": lambda x: F.conv2d(x, KERNEL) + F.conv2d(x.relu(), -KERNEL),
    "long-stride": lambda x: F.conv2d(x, KERNEL, stride=9),
    "deconvolution": lambda x: (
        F.conv_transpose2d(x, KERNEL.repeat(1, 1, 2, 2), stride=2, padding=1, dilation=2),
        F.conv_transpose3d(x[..., None], KERNEL[..., None], stride=2),
    ),
}


@pytest.mark.parametrize("name", AT_RISK)
def test_a_library_without_the_fault_gets_a_simpler_network_with_the_same_values(layers, name):
    off = [name, "matmul-with-vector", "short-matmul"] if name == "matmul-of-one-term" else [name]
    assert len(layers(AT_RISK[name], off)) < len(layers(AT_RISK[name]))


def test_the_softmax_of_a_scalar_has_a_barrier(layers):
    """Without it, the engine loses a NaN in the case `mixtures/softmax/float32`."""
    assert "GATHER" in layers(lambda x: x.sum().softmax(0))


def test_a_gather_builds_though_one_of_its_readers_transposes_it():
    function = AT_RISK["shared-gather"]
    x = X.to(DEVICE)
    torch.testing.assert_close(build(function, x, require_full_compilation=True)(x), function(x))


def test_attention_over_a_few_keys_keeps_large_scores_in_float32():
    # The scores are 2048 and 2049, which float16 cannot tell apart.
    query, key, value = (
        torch.tensor([[rows]], dtype=torch.float16, device=DEVICE)
        for rows in ([[1, 1]] * 2, [[2048, 0], [2048, 1]], [[0, 0], [1, 1]])
    )
    compiled = build(lambda *x: F.scaled_dot_product_attention(*x, scale=1), query, key, value)
    expected = torch.ones_like(value).sigmoid()
    torch.testing.assert_close(compiled(query, key, value), expected)


def test_a_reversal_of_one_element_is_no_reversal():
    def reverse(net, x):
        return x.slice([0], [1], [-1])

    [reversal, _] = translated(reverse, [torch.ones(1)], gpu=False).net.producers
    assert list(reversal.layer.stride) == [1]


UNRELATED = {
    "residual": lambda x: (y := F.conv2d(x, KERNEL)) + F.conv2d(F.conv2d(y, KERNEL).relu(), KERNEL),
    "strided-slice": lambda x: (x @ WEIGHT, x.sum(), x[:, ::2] + 1),
    "image-concatenation": lambda x: (F.conv2d(x, KERNEL), torch.cat([x, -x], 3)),
    "transposed": lambda x: (x.mT + 1, torch.cat([F.conv2d(x, KERNEL), x], 1)),
    "lost-bias": lambda x: (x @ WEIGHT, x.relu() * 3),
    "lost-second-cast": lambda x: (x @ WEIGHT, x.half().float()),
}


@pytest.mark.parametrize("name", UNRELATED)
def test_an_earlier_layer_that_does_not_produce_the_value_changes_nothing(layers, name):
    assert "GATHER" not in layers(UNRELATED[name])


def test_workarounds_are_chosen_by_library_and_version(monkeypatch):
    mended = table.Workaround("a fault", "a remedy", versions={"tensorrt": "<10.12"})
    monkeypatch.setitem(table.WORKAROUNDS, "mended", mended)
    assert table.needed_by("tensorrt", "10.11.0.33") == {"mended": mended}
    assert table.needed_by("tensorrt", "10.12.0.36") == {}
    assert table.needed_by("tensorrt_rtx", "1.6.1.120").keys() == table.WORKAROUNDS.keys() - {
        "mended"
    }


def test_the_docs_list_every_workaround():
    page = (Path(__file__).parents[2] / "docs" / "internals.md").read_text(encoding="utf-8")
    section = page.partition("## Faults of TensorRT-RTX")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `([a-z0-9-]+)` \|", section, re.MULTILINE) == list(table.WORKAROUNDS)


UNSAFE = {
    "a stride above 8": lambda net, x: net.layer(
        "convolution_nd", x, 6, (1, 1), torch.ones(6, 4, 1, 1), None, stride_nd=(9, 1)
    ),
    "broadcast of a computed tensor": lambda net, x: net.layer(
        "elementwise", x, x.narrow(3, 0, 1), net.trt.ElementWiseOperation.SUB
    ),
    "softmax over a short dimension": lambda net, x: net.layer("softmax", x, axes=1),
    "height or width": lambda net, x: net.concatenate([convolution(net, x)] * 2, 3),
    "slice that fills": lambda net, x: net.layer(
        "slice", x, [-1] * 4, [2] * 4, [1] * 4, mode=net.trt.SampleMode.FILL
    ),
    "with a step, of a reduction": lambda net, x: net.layer(
        "slice",
        net.layer("reduce", x, net.trt.ReduceOperation.SUM, 2, True),
        [0] * 4,
        [1, 1, 1, 2],
        [1, 1, 1, 2],
    ),
    "sums one term": lambda net, x: matmul(net, x.narrow(3, 0, 1), x.narrow(3, 1, 1)),
    "3-D deconvolution": lambda net, x: net.layer(
        "deconvolution_nd", x.with_rank(5), 1, (1, 1, 1), torch.ones(2), None
    ),
}


@pytest.mark.parametrize("form", UNSAFE)
def test_the_builder_refuses_what_the_engine_gets_wrong(form):
    with pytest.raises(refcompiler.RefCompilerError, match=f"{form} is not safe"):
        builder.build(translated(UNSAFE[form], [X], gpu=DEVICE == "cuda"))


def test_a_row_statistic_may_be_broadcast_along_its_row_only():
    def centred(net, x):
        mean = net.layer("reduce", x.narrow(0, 0, 1), net.trt.ReduceOperation.AVG, 2, True)
        return net.layer("elementwise", x, mean, net.trt.ElementWiseOperation.SUB)

    builder.build(translated(centred, [torch.ones(1, 256)], gpu=DEVICE == "cuda"))
    with pytest.raises(refcompiler.RefCompilerError, match="computed tensor is not safe"):
        builder.build(translated(centred, [torch.ones(2, 256)], gpu=DEVICE == "cuda"))


def test_a_users_converter_with_an_unsafe_layer_is_refused_on_every_device(monkeypatch):
    monkeypatch.setattr(registry, "CONVERTERS", dict(registry.CONVERTERS))
    refcompiler.converter("aten.neg")(UNSAFE["softmax over a short dimension"])
    x = X.to(DEVICE)
    with pytest.warns(refcompiler.RefCompilerWarning, match="runs in PyTorch.*is not safe"):
        compiled = build(torch.neg, x, pass_through_build_failures=False)
    assert torch.equal(compiled(x), -x)


@pytest.mark.parametrize("activation", [F.relu, F.gelu])
def test_a_division_after_an_activation_keeps_the_bias(activation):
    linear, x = torch.nn.Linear(32, 128).to(DEVICE), torch.randn(16, 2, 32, device=DEVICE)
    model = torch.nn.Sequential(linear, Function(lambda y: activation(y) / 3))
    assert_close_at_tf32(build(model, x)(x), model(x))


def rms(x):
    return x * (x.float().square().mean(-1, True) + 1e-5).rsqrt().to(x.dtype)


WITH_ROW_STATISTICS = {
    "twice": lambda x: rms(rms(x) + x.flip(0)),
    "centred": lambda x: rms(x - x.mean(-1, True)),
    "softmax": lambda x: (y := (x - x.amax(-1, True)).exp()) / y.sum(-1, True),
    "then-reduced": lambda x: ((x - x.amin(-1, True)).mean(-1), rms(x).amax(0), rms(x).sum()),
    "of-another": lambda x: (x.flip(0) / x.abs().amax(-1, True)).square().sum(-1),
    "of-more-columns": lambda x: (x[..., :9] - x.amax(-1, True)).sum(-1),
    "then-multiplied": lambda x: (rms(x) @ x.mT, rms(x)[-1] @ x[0].mT),
}


@pytest.mark.parametrize("name", WITH_ROW_STATISTICS)
@pytest.mark.parametrize(("length", "dtype"), [(256, torch.float16), (2051, torch.float32)])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_statistic_of_long_rows_is_broadcast_rightly(name, length, dtype, is_dynamic):
    model, counts = WITH_ROW_STATISTICS[name], (1, 3, 40) if is_dynamic else (3,)
    examples = [torch.rand(n, 2, length, device=DEVICE).sub(0.25).to(dtype) for n in counts]
    spec = ranged(*counts, 2, length, dtype=dtype) if is_dynamic else examples[0]
    compiled = build(model, spec, require_full_compilation=True)
    for x in examples:
        for actual, exact in zip(*map(tree_leaves, (compiled(x), model(x.double()))), strict=True):
            assert (actual - exact).norm() < 2**-7 * exact.norm()


def test_an_rms_norm_of_long_rows_is_one_kernel():
    compiled = build(rms, torch.randn(4, 2048, device=DEVICE))
    [segment] = segments_of(compiled.body).values()
    assert bytes(segment.engine.serialize()).count(b" function={ name=") == 1
