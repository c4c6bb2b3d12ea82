"""`save` and `load`."""

import collections
import dataclasses
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.conversion import builder, library
from refcompiler.options import limits
from refcompiler.support import registry
from refcompiler.testing import zoo

from .. import saved_model
from ..models import DEVICE, assert_close_at_tf32, build, children, conv_net, needs_gpu, ranged


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.rcm"


@pytest.fixture
def again(path):
    def again(compiled, **options):
        refcompiler.save(compiled, path)
        return refcompiler.load(path, **options)

    return again


def ones(*shape, **keywords):
    return torch.ones(shape, device=DEVICE, **keywords)


@pytest.mark.parametrize("fast", [True, False])
def test_segments_shapes_nesting_and_buffers_survive(again, fast, monkeypatch):
    model = saved_model.Model().to(DEVICE)
    compiled = saved_model.compile_model(DEVICE, use_fast_partitioner=fast)
    saved_model.assert_runs_like(compiled, model, DEVICE)  # so the buffer is saved at 5
    monkeypatch.setattr(builder, "build", None)
    monkeypatch.setattr(pickle, "Unpickler", None)
    loaded = again(again(compiled))
    saved_model.assert_runs_like(loaded, model, DEVICE)
    assert len(loaded.summary.segments) == 2
    assert children(loaded) == children(compiled)
    assert refcompiler.explain(loaded) == refcompiler.explain(compiled)
    args, keywords = saved_model.call(6, DEVICE)
    with pytest.raises(RefCompilerError, match="'x' is 6, outside the compiled range 1 to 5"):
        loaded(*args, **keywords)


def test_a_version_1_file_loads(path):
    # A later TensorRT must build it again. A mark would lose to `fresh_state`'s filter.
    warnings.filterwarnings("ignore", ".*builds them again")
    path.write_bytes(saved_model.stored(1))
    loaded = refcompiler.load(path)
    saved_model.assert_runs_like(loaded, saved_model.Model().to(DEVICE), DEVICE)
    assert loaded.executor == ("tensorrt" if DEVICE == "cuda" else "simulator")
    assert len(loaded.summary.segments) == 2
    assert "aten.lgamma.default" in refcompiler.explain(loaded)
    assert "Autocast: " in refcompiler.explain(loaded)


def test_a_version_2_file_loads(path):
    warnings.filterwarnings("ignore", ".*builds them again")
    path.write_bytes(saved_model.stored(2))
    loaded, model = refcompiler.load(path), saved_model.Decoder().to(DEVICE)
    for x in torch.randn(8, 2, device=DEVICE).split([4, 1, 3]):
        assert torch.equal(loaded(x), model(x))
    assert (loaded.length, len(loaded.convention.signature.profiles)) == (8, 2)


def test_it_loads_in_a_new_process_without_the_models_source(path):
    refcompiler.save(saved_model.compile_model(DEVICE), path)
    args, keywords = saved_model.call(3, DEVICE)
    torch.save((args, keywords), path.with_name("call.pt"))
    script = """
import sys, torch, refcompiler
args, keywords = torch.load("call.pt")
scores = refcompiler.load("model.rcm").module()(*args, **keywords)["scores"]
assert "tests" not in sys.modules
torch.save(scores.best, "result.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=path.parent, check=True)
    expected = saved_model.Model().to(DEVICE)(*args, **keywords)["scores"].best
    torch.testing.assert_close(torch.load(path.with_name("result.pt")), expected, atol=1e-2, rtol=0)


def test_the_file_has_the_weights_that_were_compiled(again):
    model, x = nn.Linear(4, 4).to(DEVICE), ones(2, 4)
    compiled, expected = build(model, x), model(x)
    model.weight.zero_()
    assert_close_at_tf32(again(compiled)(x), expected)


def test_another_tensorrt_builds_the_engines_again_and_says_so(path, monkeypatch):
    model = zoo.Bert(50, 16, 32, 2, 1).eval().to(DEVICE)
    tokens = refcompiler.Input(
        min_shape=(1, 2), opt_shape=(2, 8), max_shape=(3, 16), dtype=torch.int64
    )
    refcompiler.save(build(model, tokens), path)
    monkeypatch.setattr(library.load(DEVICE == "cuda"), "name", "TensorRT 99")
    with pytest.warns(RefCompilerWarning, match="so TensorRT 99 builds them again"):
        loaded = refcompiler.load(path)
    x = torch.randint(50, (3, 11), device=DEVICE)
    assert_close_at_tf32(loaded(x), model(x))


@needs_gpu
def test_an_engine_that_does_not_load_is_built_again(path, monkeypatch):
    model, x = conv_net().cuda(), torch.randn(1, 3, 8, 8, device="cuda")
    compiled = build(model, x)
    monkeypatch.setattr(compiled._run_on_acc_0.engine, "serialize", lambda: b"another GPU's" * 99)
    refcompiler.save(compiled, path)
    with pytest.warns(RefCompilerWarning, match="does not fit this GPU, so it is built again"):
        assert_close_at_tf32(refcompiler.load(path)(x), model(x))


@needs_gpu
def test_a_file_from_the_gpu_runs_on_the_simulator(again):
    loaded = again(saved_model.compile_model("cuda"), device="cpu")
    saved_model.assert_runs_like(loaded, saved_model.Model(), "cpu")


def branches(x):
    return torch.cond(x.sum() > 0, lambda y: y.sin() + 1, lambda y: y.cos(), (x * 2,)) * 3


PROGRAMS = {
    "control-flow": branches,
    "sizes-from-data": lambda x: (x * 2)[x > 0].cumsum(0),
    "no-segment": lambda x: x.lgamma(),
    "odd-constants": lambda x: (
        x.clamp(-float("inf"), 1) * torch.tensor(1j, device=x.device),
        x.bfloat16() + torch.ones(4, dtype=torch.bfloat16, device=x.device),
        x.new_empty(0),
    ),
    "arithmetic-on-sizes": lambda x: x.repeat(3, 1)[: x.shape[0] // 2 + 1] / x.shape[0] ** 0.5,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(again, name):
    loaded = again(build(PROGRAMS[name], ranged(2, 3, 8, 4)))
    for x in (ones(2, 4), -ones(7, 4)):
        torch.testing.assert_close(loaded(x), PROGRAMS[name](x))


def test_a_class_that_is_not_imported_becomes_a_named_tuple(path):
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    torch.export.register_dataclass(Pair)
    pair = Pair(ones(2), ones(2) * 3)
    try:
        refcompiler.save(build(lambda p: Pair(p.right * 2, -p.left), pair), path)
        assert type(refcompiler.load(path)(pair)) is Pair
    finally:
        pytree._deregister_pytree_node(Pair)
    with pytest.warns(RefCompilerWarning, match="Pair is not imported, so a named tuple"):
        loaded = refcompiler.load(path)
    result = loaded(pair)
    assert (result.left.tolist(), result.right.tolist()) == ([6, 6], [-1, -1])
    with pytest.raises(RefCompilerError, match="not nested as traced"):
        loaded([ones(2), ones(2)])


@torch.library.custom_op("saving_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


def test_a_custom_op_runs_only_if_it_is_trusted(again):
    compiled = build(lambda x: triple(x + 1), ones(2))
    with pytest.raises(RefCompilerError, match=r"pass trusted_ops=\['saving_test'\]"):
        again(compiled)
    assert again(compiled, trusted_ops=["saving_test::triple"])(ones(2)).tolist() == [6, 6]


def test_without_its_converter_a_segment_runs_in_pytorch(path, monkeypatch):
    refcompiler.save(
        refcompiler.compile(nn.Linear(4, 4), inputs=[torch.ones(4)], min_block_size=1), path
    )
    expected = refcompiler.load(path, device="cpu")(torch.ones(4))
    monkeypatch.delitem(registry.CONVERTERS, torch.ops.aten.linear.default)
    with pytest.warns(RefCompilerWarning, match="runs in PyTorch instead.*has no converter"):
        loaded = refcompiler.load(path, device="cpu")
    assert_close_at_tf32(loaded(torch.ones(4)), expected)


def test_torch_tensorrts_spelling(path):
    compiled = build(torch.neg, ones(2))
    refcompiler.save(compiled, str(path), inputs=[ones(2)])
    assert refcompiler.load(str(path)).module()(ones(2)).tolist() == [-1, -1]
    with pytest.warns(RefCompilerWarning, match="output_format has no effect"):
        refcompiler.save(compiled, path, arg_inputs=[ones(2)], output_format="exported_program")


def by_key(x):
    return collections.defaultdict(list, doubled=x * 2)


REFUSALS = {
    "returns on the export path, not Linear": lambda path: refcompiler.save(nn.Linear(1, 1), path),
    "torch.compile's graphs": lambda path: refcompiler.save(
        refcompiler.compile(nn.ReLU(), "torch_compile"), path
    ),
    "a dry run built none": lambda path: refcompiler.save(
        build(torch.neg, ones(2), dryrun=True), path
    ),
    "is 3, but must be 2": lambda path: refcompiler.save(
        build(torch.neg, ones(2)), path, inputs=[ones(3)]
    ),
    "no option 'input'": lambda path: refcompiler.save(build(torch.neg, ones(2)), path, input=1),
    "cannot hold <class 'list'>": lambda path: refcompiler.save(build(by_key, ones(2)), path),
    "would not load: a size's upper bound": lambda path: refcompiler.save(
        build(torch.lgamma, ranged(1, 2, 2**41)), path
    ),
    "cannot write": lambda path: refcompiler.save(build(torch.neg, ones(2)), path / "inside"),
    "expected a file's path": lambda path: refcompiler.save(build(torch.neg, ones(2)), None),
    "No such file": lambda path: refcompiler.load(path.with_name("absent")),
    "Is a directory": lambda path: refcompiler.load(path.parent),
    "trusted_ops must be names": lambda path: refcompiler.load(path, trusted_ops=True),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_cause_and_leaves_the_old_file(path, message):
    path.write_bytes(b"old")
    with pytest.raises(RefCompilerError, match=message):
        REFUSALS[message](path)
    assert [(x.name, x.read_bytes()) for x in path.parent.iterdir()] == [(path.name, b"old")]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(path):
    script = """
import os, resource, signal, sys, torch, refcompiler
compiled = refcompiler.compile(torch.nn.Linear(99, 99), inputs=[torch.ones(99)], min_block_size=1)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    refcompiler.save(compiled, sys.argv[1])
except refcompiler.RefCompilerError as error:
    print(error, os.listdir(os.path.dirname(sys.argv[1])), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # now the same write kills the process
refcompiler.save(compiled, sys.argv[1])
"""
    path.write_bytes(b"old")
    run = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "cannot write" in run.stdout
    assert run.stdout.endswith("['model.rcm']\n")
    assert run.returncode < 0
    assert path.read_bytes() == b"old"
    assert len(os.listdir(path.parent)) > 1
    refcompiler.save(build(torch.neg, ones(2)), path.with_name("next.rcm"))
    assert sorted(os.listdir(path.parent)) == ["model.rcm", "next.rcm"]


def test_whatever_the_reader_refuses_is_not_written(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ELEMENTS", 15)
    with pytest.raises(RefCompilerError, match=r"would not load: .* is 16, and the limit is 15"):
        refcompiler.save(build(nn.Linear(4, 4).to(DEVICE), ones(4)), path)
    assert not os.listdir(path.parent)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow fewer names")
def test_any_legal_name(tmp_path):
    compiled = build(torch.neg, ones(2))
    for name in ("\u6a21" * 85, "\U0001f600" * 63, "x" * 255, "-[a]*? \n.", b"latin-1 \xe9"):
        folder = tmp_path / os.fsdecode(name)
        path = folder / folder.name
        given = os.fsencode(path) if isinstance(name, bytes) else path
        refcompiler.save(compiled, given)
        assert refcompiler.load(given)(ones(2)).tolist() == [-1, -1]
        assert list(folder.iterdir()) == [path]


def test_buffers_with_equal_values_stay_apart(again):
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Buffer(ones(2)), nn.Buffer(ones(2))

        def forward(self, x):
            return self.up.add_(x) * self.down.sub_(x)

    model = Counts()
    loaded = again(build(model, ones(2)))
    for _ in range(2):
        assert torch.equal(loaded(ones(2)), model(ones(2)))
