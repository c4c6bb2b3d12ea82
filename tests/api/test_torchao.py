"""Models that torchao has quantised, through both frontends and the rest of the API."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import refcompiler
from refcompiler.errors import ExportError, OptionError
from refcompiler.storage import cache

from ..models import DEVICE, accelerated_ops, build, ranged

ao = pytest.importorskip("torchao.quantization")
prototype = pytest.importorskip("torchao.prototype.quantization.quant_api")
pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
cpu_int4 = pytest.importorskip("torchao.prototype.quantization.int4.inference_workflow")
intmm = pytest.importorskip("torchao.kernel.intmm")

WHOLE = {"min_block_size": 1, "require_full_compilation": True}
FLOAT8 = "float8_e4m3fn"


@pytest.fixture(autouse=True)
def no_global_settings(monkeypatch):
    """Most of torchao's recipes would change Inductor's, and float32's precision, for good."""
    monkeypatch.setattr(ao.utils, "recommended_inductor_config_setter", lambda: None)


@pytest.fixture(autouse=True)
def same_graph_on_every_cpu(monkeypatch):
    """On some CPUs torchao shifts activations to uint8, which it never does on a GPU."""
    monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda: False)


def int4():
    if DEVICE == "cpu":
        return cpu_int4.PrototypeInt4WeightOnlyConfig(group_size=32)
    return ao.Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d")


def static_float8():
    scale = torch.full((1, 1), 0.01, device=DEVICE)
    return prototype.Float8StaticActivationFloat8WeightConfig(
        act_quant_scale=scale, granularity=ao.PerTensor()
    )


# Each recipe, with what its layers store and what they run in.
RECIPES = {
    "int8-weights": (ao.Int8WeightOnlyConfig, "int8", "bfloat16"),
    "int8-groups": (
        lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
        "int8",
        "bfloat16",
    ),
    "int8-dynamic": (ao.Int8DynamicActivationInt8WeightConfig, "int8", "int8"),
    "int4-groups": (
        lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "int4",
        "bfloat16",
    ),
    "int4-packed": (int4, "int4", "bfloat16"),
    "float8-weights": (ao.Float8WeightOnlyConfig, FLOAT8, "bfloat16"),
    "float8-static": (static_float8, FLOAT8, FLOAT8),
}
if DEVICE == "cuda":
    RECIPES["float8-dynamic"] = ao.Float8DynamicActivationFloat8WeightConfig, FLOAT8, FLOAT8


def perceptron():
    layers = nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)
    return nn.Sequential(*layers).to(DEVICE, torch.bfloat16).eval()


def quantized(recipe, model=None, **options):
    model = perceptron() if model is None else copy.deepcopy(model)
    if RECIPES[recipe][2] == FLOAT8:
        # Rounding to float8 magnifies any error of an earlier layer, which only the conformance
        # oracle can bound. So the one quantised layer gets an exact input.
        model[0] = model[1] = nn.ReLU()
        model[2] = nn.Linear(64, 64).to(DEVICE, torch.bfloat16)
    ao.quantize_(model, RECIPES[recipe][0](), **options)
    return model


def rows(count=32):
    return torch.randn(count, 64, device=DEVICE).bfloat16()


def assert_agrees(compiled, model, x):
    """To within three roundings of bfloat16."""
    expected = model(x).float()
    assert (compiled(x) - expected).norm() < 3 * 2**-8 * expected.norm()


@pytest.mark.parametrize("recipe", RECIPES)
def test_export_save_load_and_refit(recipe, tmp_path):
    model, other = quantized(recipe), quantized(recipe)
    compiled = build(model, ranged(17, 32, 64, 64, dtype=torch.bfloat16), **WHOLE)
    refcompiler.save(compiled, tmp_path / "module")
    loaded = refcompiler.load(tmp_path / "module", trusted_ops=["torchao"])
    assert_agrees(loaded, model, rows(40))
    line = "  2: {} weights, runs in {} in TensorRT".format(*RECIPES[recipe][1:])
    assert line in refcompiler.explain(loaded)
    assert_agrees(refcompiler.refit(loaded, other.state_dict()), other, rows(40))


@pytest.mark.parametrize("recipe", RECIPES)
def test_torch_compile(recipe):
    model = quantized(recipe)
    compiled = refcompiler.compile(model, ir="torch_compile", **WHOLE)
    for count in (32, 48):
        assert_agrees(compiled, model, rows(count))
    assert "2: {} weights, runs in {}".format(*RECIPES[recipe][1:]) in refcompiler.explain(compiled)


def test_activations_shifted_to_uint8_give_the_same_results(monkeypatch):
    monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda: True)
    monkeypatch.setattr(intmm, "_cpu_is_amx_tile_supported", lambda: False)
    model = quantized("int8-dynamic")
    compiled = build(model, rows())
    monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda: False)  # exact on any CPU
    assert_agrees(compiled, model, rows())


def test_torch_compile_sees_a_change_inside_a_weight():
    model = quantized("int8-weights")
    compiled = refcompiler.compile(model, ir="torch_compile", **WHOLE)
    compiled(rows())
    model[2].weight.scale.mul_(2)
    assert_agrees(compiled, model, rows())


def test_a_file_runs_without_trusting_torchao(tmp_path):
    model = quantized("int8-dynamic")
    refcompiler.save(build(model, rows()), tmp_path / "module")
    assert_agrees(refcompiler.load(tmp_path / "module"), model, rows())


def test_cache_tells_scales_apart(tmp_path, monkeypatch):
    hits, read = [], cache.Entry.read
    monkeypatch.setattr(cache.Entry, "read", lambda x: hits.append(read(x)) or hits[-1])
    model, options = quantized("int4-groups"), {"engine_cache_dir": tmp_path}
    for factor in (1, 1, 2):
        model[0].weight.scale.mul_(factor)
        compiled = build(
            model, rows(), cache_built_engines=True, reuse_cached_engines=True, **options
        )
        assert_agrees(compiled, model, rows())
    assert [hit is not None for hit in hits] == [False, True, False]


def test_refit_refuses_weights_of_another_recipe():
    model = quantized("float8-weights")
    state = {**model.state_dict(), "0.weight": copy.deepcopy(model[0].weight)}
    state["0.weight"].qdata = state["0.weight"].qdata.view(torch.int8)
    compiled = build(model, rows())
    with pytest.raises(OptionError, match=r"'0.weight.qdata' is torch.int8, not"):
        refcompiler.refit(compiled, state)
    with pytest.raises(OptionError, match=r"lacks '0.weight.qdata'"):
        refcompiler.refit(compiled, perceptron().state_dict())


def test_compare_layers_finds_the_layer_to_leave_unquantised():
    original = perceptron()
    model = quantized("int4-groups", original, filter_fn=lambda _, name: name == "0")
    model = quantized("int8-weights", model, filter_fn=lambda _, name: name == "2")
    found = refcompiler.compare_layers(model, [rows()], reference=original)
    assert str(found).startswith("0 adds the most error")
    first, second = (layer.error for layer in found.layers)
    assert first > 0.04 > 0.01 > second  # the first layer's error is not counted again
    assert refcompiler.compare_layers(model, [rows()]).first_loss is None
    with pytest.raises(OptionError, match="no layer of the same name"):
        refcompiler.compare_layers(model, [rows()], reference=nn.Identity())


@pytest.mark.parametrize("dtype, gain", [(torch.bfloat16, 1), (torch.float16, 1500)])
@pytest.mark.parametrize("granularity", [ao.PerAxis(0), ao.PerGroup(128)])
def test_a_zero_point_neither_cancels_nor_overflows(dtype, gain, granularity):
    model = nn.Sequential(nn.Linear(4096, 64, bias=False)).to(DEVICE, dtype)
    model[0].weight.normal_(0, 0.02)
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, granularity, ao.MappingType.ASYMMETRIC))
    x = (torch.randn(4, 4096, device=DEVICE).relu() * gain).to(dtype)
    assert_agrees(build(model, x, **WHOLE), model, x)


def convolutional():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 16)
    layers[1].running_var.uniform_(0.1, 2)
    return nn.Sequential(*layers).to(DEVICE).eval()


def converted(model, x, **options):
    config = x86.get_default_x86_inductor_quantization_config(**options)
    # On torch 2.11 the quantiser finds no layer in a non-strict export.
    exported = torch.export.export(model, (x,), strict=True).module()
    prepared = pt2e.prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
    prepared(x)
    return pt2e.convert_pt2e(prepared)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e(is_dynamic):
    x = torch.randn(4, 3, 8, 8, device=DEVICE)
    original = convolutional()
    model, other = (converted(m, x, is_dynamic=is_dynamic) for m in (original, convolutional()))
    compiled = build(model, x, **WHOLE)
    assert compiled.summary.quantized == (
        "0: int8 weights, runs in float32 in TensorRT",
        "4: int8 weights, runs in int8 in TensorRT",
    )
    if not is_dynamic:
        with pytest.raises(OptionError, match="scales are in its graph"):
            refcompiler.refit(compiled, other.state_dict())
    traced = refcompiler.compile(model, ir="torch_compile", **WHOLE)
    with torch.backends.cudnn.flags(allow_tf32=False):
        for actual, eager in [
            (compiled(x), model),
            (traced(x), model),
            (refcompiler.refit(compiled, other)(x), other),
        ]:
            assert (actual - eager(x)).norm() < 1e-3 * actual.norm()  # quantising costs 1e-2
    errors = [x.error for x in refcompiler.compare_layers(model, [x], reference=original).layers]
    assert len(errors) == 2
    assert 1e-3 < min(errors) <= max(errors) < 0.03  # so the folded batch norm is allowed for


class Halved(torch.Tensor):
    """A weight that acts only at dispatch, as older quantisation libraries' do."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Halved(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op.is_view:
            return Halved(op(args[0].inner, *args[1:]))
        return op(*tree_map_only(cls, lambda x: x.inner / 2, args), **kwargs or {})


@pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])
def test_any_subclass_that_names_its_tensors(ir):
    model = perceptron()
    model[0].weight = nn.Parameter(Halved(model[0].weight.detach()), requires_grad=False)
    compiled = refcompiler.compile(model, inputs=[rows()], ir=ir, **WHOLE)
    assert_agrees(compiled, model, rows())
    assert accelerated_ops(compiled)


def test_a_subclass_that_reaches_the_result_is_refused():
    model = nn.Linear(64, 8, bias=False).to(DEVICE, torch.bfloat16)
    model.weight = nn.Parameter(TwoTensor(model.weight.detach(), model.weight.detach() * 2))
    with pytest.raises(ExportError, match="returns a tensor subclass"):
        build(model, rows())
    with pytest.warns(refcompiler.RefCompilerWarning, match="returns a tensor subclass"):
        actual = refcompiler.compile(model, ir="torch_compile")(x := rows())
    assert torch.equal(actual.b, model(x).b)
