"""Only the ops that fail to build are left to PyTorch, and a model with no engine warns."""

import warnings

import pytest
import torch

import refcompiler
from refcompiler import RefCompilerWarning
from refcompiler.conversion import builder
from refcompiler.errors import TensorRTError
from refcompiler.partitioning.partitioner import NO_ENGINE
from refcompiler.runtime import isolation
from refcompiler.torch_compile.backend import graphs_run_by
from tests.models import DEVICE, Function, build, ranged

X = torch.linspace(-1, 1, 12, device=DEVICE).reshape(3, 4)
LENIENT = {"pass_through_build_failures": False}


@pytest.fixture
def reject(monkeypatch):
    """Fail each network that has all these unary ops. Returns a list of each build's unary ops."""

    def install(*names):
        def picky(translation, stop):
            net = translation.net
            layers = list(map(net.definition.get_layer, range(net.definition.num_layers)))
            builds.append(set())
            for layer in layers:
                if net.trt.ILayer.type.fget(layer).name == "UNARY":
                    layer.__class__ = net.trt.IUnaryLayer
                    builds[-1].add(layer.op.name)
            if builds[-1].issuperset(names):
                raise TensorRTError("no kernel")
            return real(translation, stop)

        builds, real = [], builder.build
        monkeypatch.setattr(builder, "build", picky)
        return builds

    return install


def blocks(x):
    for _ in range(3):
        x = ((x * 2 + 1).abs().sin() - x).cos() * 3
    return x


def left(compiled):
    return [op for graph in graphs_run_by(compiled) for op, _, _ in graph.summary.fallbacks]


@pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])
def test_one_search_finds_every_op_of_a_kind(reject, ir):
    builds = reject("SIN")
    with pytest.warns(RefCompilerWarning, match="sin.*with 2 more of its kind.*no kernel"):
        compiled = build(blocks, ranged(1, 3, 5, 4), ir=ir, device=DEVICE, **LENIENT)
        torch.testing.assert_close(compiled(X), blocks(X))
    assert left(compiled) == ["aten.sin.default"] * 3
    assert len(builds) <= 1 + 2 * 5 + 4  # the whole, five halvings of 21 ops, and the segments


def test_ops_that_fail_only_together_are_parted_and_the_result_is_stored(reject, tmp_path):
    def model(x):
        return ((x.exp().lgamma().sin() * 2 + 1).cos() - x) * 3

    builds = reject("SIN", "COS")
    cache = {"cache_built_engines": True, "reuse_cached_engines": True}
    for count in (1, 2):
        with pytest.warns(RefCompilerWarning, match="cos.* runs in PyTorch instead"):
            compiled = build(model, X, engine_cache_dir=tmp_path, **cache, **LENIENT)
        assert builds.count({"EXP"}) == count  # partitioning again does not build it again
    assert builds[-1] & {"SIN", "COS"}  # a trial: the final engines came from the cache
    refcompiler.save(compiled, tmp_path / "saved")
    loaded = refcompiler.load(tmp_path / "saved")
    assert left(loaded) == ["aten.lgamma.default", "aten.cos.default"]
    torch.testing.assert_close(loaded(X), model(X))


def test_the_search_gives_up(reject, monkeypatch):
    builds = reject()
    monkeypatch.setattr(isolation, "MAX_TRIALS", 3)
    with pytest.warns(RefCompilerWarning) as said:
        compiled = build(blocks, X, **LENIENT)
    assert len(builds) == 3
    assert "segment _run_on_acc_0 runs in PyTorch" in str(said[-2].message)
    assert NO_ENGINE in str(said[-1].message)
    assert torch.equal(compiled(X), blocks(X))


def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


@pytest.mark.parametrize(
    ("model", "options", "warns"),
    [
        (torch.neg, {}, True),
        (torch.neg, {"ir": "torch_compile"}, True),
        (torch.neg, {"dryrun": True}, False),
        (torch.neg, {"torch_executed_ops": ["aten.neg"]}, False),
        (torch.t, {}, False),
        (broken, {"ir": "torch_compile"}, False),
    ],
)
def test_no_engine_warns_unless_it_is_expected(model, options, warns):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        refcompiler.compile(Function(model), inputs=[X], **options)(X)
    found = [str(x.message) for x in said if NO_ENGINE in str(x.message)]
    assert ["min_block_size=5" in text for text in found] == [True] * warns
