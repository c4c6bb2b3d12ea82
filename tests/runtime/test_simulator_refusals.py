"""The simulator refuses what it does not model, since a guess would be wrong in silence."""

import dataclasses

import pytest
import torch

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.conversion import library
from refcompiler.ir.ops import aten
from refcompiler.runtime.simulator import layers
from refcompiler.runtime.simulator.interpreter import Simulator
from refcompiler.support import registry

from ..models import build, ranged
from .test_simulator_against_engine import X, pooling, translated

ROWS = torch.tensor([[1], [0]])


def slice_with_axes_as_input(net, x, rows):
    layer = net.add("slice", x, (1,), (2,), (1,))
    net.set_input(layer, 5, net.vector([2]))
    return net.output_of(layer)


def vector_product(net, x, rows):
    kinds = net.trt.MatrixOperation
    return net.layer("matrix_multiply", x, kinds.VECTOR, x, kinds.VECTOR)


def bfloat16_by_address(net, x, rows):
    return net.layer("constant", (2,), net.trt.Weights(net.trt.bfloat16, X.data_ptr(), 2))


REFUSED = {
    "mode=ND": lambda net, x, rows: net.layer("gather_v2", x, rows, net.trt.GatherMode.ND),
    "num_elementwise_dims=1": lambda net, x, rows: net.layer(
        "gather", x, rows, 1, num_elementwise_dims=1
    ),
    "op0=VECTOR": vector_product,
    r"shape=\(2, 4, 12, 8\)": lambda net, x, rows: net.layer("resize", x, shape=(2, 4, 12, 8)),
    r"axes=\(2,\)": lambda net, x, rows: net.layer("slice", x, (1,), (2,), (1,), axes=(2,)),
    "input 5": slice_with_axes_as_input,
    "type=MAX_AVERAGE_BLEND": lambda net, x, rows: pooling("MAX_AVERAGE_BLEND", blend_factor=0.5)(
        net, x
    ),
    "type=ELU": lambda net, x, rows: net.activation("ELU", x),
    "dtype UINT8": lambda net, x, rows: net.layer(
        "cast", net.layer("cast", x, net.trt.uint8), net.trt.float32
    ),
    "weights cannot be read back": bfloat16_by_address,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_layer_is_refused_with_what_is_not_modelled(reason):
    translation = translated(REFUSED[reason], [X, ROWS], gpu=False)
    with pytest.raises(RefCompilerError, match=f"cannot simulate .*{reason}"):
        Simulator(translation)


def test_a_setting_that_no_model_mentions_is_refused(monkeypatch):
    forgetful = dataclasses.replace(layers.LAYERS["REDUCE"], free=["axes"])
    monkeypatch.setitem(layers.LAYERS, "REDUCE", forgetful)
    with pytest.raises(RefCompilerError, match="keep_dims=True is not modelled"):
        Simulator(translated(lambda net, x: net.reduce("SUM", x, [0], True), [X], gpu=False))


def test_each_free_setting_exists():
    trt = library.load(False).trt
    for model in layers.LAYERS.values():
        assert set(model.free) <= set(vars(getattr(trt, model.class_name)))


def replace_converter(monkeypatch, op, convert):
    entry = dataclasses.replace(registry.CONVERTERS[op], convert=convert)
    monkeypatch.setitem(registry.CONVERTERS, op, entry)


def test_a_refused_layer_of_a_users_converter_runs_in_pytorch(monkeypatch):
    def blend(net, x):
        return net.layer("pooling_nd", x, net.trt.PoolingType.MAX_AVERAGE_BLEND, (1, 1))

    replace_converter(monkeypatch, aten.relu.default, blend)
    with pytest.warns(RefCompilerWarning, match="MAX_AVERAGE_BLEND"):
        compiled = refcompiler.compile(torch.nn.ReLU(), inputs=[X], min_block_size=1, device="cpu")
    assert torch.equal(compiled(X), X.relu())


def test_a_negative_index_on_a_dynamic_axis_is_an_error(monkeypatch):
    replace_converter(
        monkeypatch, aten.relu.default, lambda net, x: x.take(net.iota(x.shape[0]) - 1)
    )
    compiled = build(torch.nn.ReLU(), ranged(1, 2, 4), device="cpu")
    with pytest.raises(RefCompilerError, match="negative index is undefined on a dynamic axis"):
        compiled(torch.ones(3))
