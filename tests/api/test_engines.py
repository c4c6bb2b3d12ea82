"""Plain engine files, and the profile of an engine's layers."""

import re
from unittest import mock

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning, cli
from refcompiler.conversion import builder, library
from refcompiler.runtime import controls
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.simulator.interpreter import Simulator

from ..models import DEVICE, Function, assert_close_at_tf32, build, needs_gpu, ranged

convert = refcompiler.dynamo.convert_exported_program_to_serialized_trt_engine
X = torch.linspace(-2, 2, 24).view(3, 8)


class Head(nn.Linear):
    def forward(self, image):
        hidden = super().forward(image)
        return hidden.softmax(-1).sin()

    def several(self, image, extra, scale):
        y = self(image) * scale + extra["bias"]
        return y.t(), None, y[0], image, self.bias * 2


def simulated(compile, *args, **kwargs):
    """The bindings' names, and the network on the simulator."""
    with mock.patch.object(builder, "build", wraps=builder.build) as spy:
        assert type(compile(*args, **kwargs)) is bytes
    translation = spy.call_args.args[0]
    bindings = [*translation.bindings.inputs, *translation.bindings.outputs]
    return [binding.name for binding in bindings], Simulator(translation)


def test_bindings_follow_the_arguments_and_views_are_written_out():
    model, bias = Head(8, 8), X[0]
    inputs = [ranged(1, 2, 4, 8), {"bias": bias}, 3]
    names, run = simulated(refcompiler.convert_method_to_trt_engine, model, "several", inputs)
    assert names == ["image", "extra_bias", "output0", "output2", "output3", "output4"]
    expected = [y for y in model.several(X, {"bias": bias}, 3) if y is not None]
    assert_close_at_tf32(run([X, bias]), expected)


def test_given_names_and_a_size_that_no_input_shows():
    model, shape = Function(lambda x: x.view(-1, 2).sum(0) + x[: x.shape[0] // 2].sum()), X.view(-1)
    dims = ({0: 2 * torch.export.Dim("n", min=2, max=16)},)
    program = torch.export.export(model, (shape,), dynamic_shapes=(dims,))
    given = {"arg_input_binding_names": ["pairs"], "output_binding_names": "sums"}
    names, run = simulated(convert, program, **given)
    assert names == ["pairs", "sums"]
    torch.testing.assert_close(run([shape[:10]]), [model(shape[:10])])


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (torch.lgamma, {}, "one plain engine: these ops must run in PyTorch:\n  aten.lgamma"),
        (lambda x: x.add_(1), {}, "writes to an input"),
        (lambda x: (x + 1, 3), {}, "'output1' is a number"),
        (torch.sin, {"output_binding_names": "args_0"}, "two bindings are named"),
        (torch.sin, {"output_binding_names": 'a"b'}, "letters, digits"),
        (torch.sin, {"arg_input_binding_names": ["a", "b"]}, "not nested as"),
        (torch.sin, {"method_name": "encode"}, "no method 'encode'"),
    ],
)
def test_what_cannot_be_a_plain_engine_is_refused(function, options, message):
    with pytest.raises(RefCompilerError, match=message):
        refcompiler.convert_method_to_trt_engine(Function(function), inputs=[X.clone()], **options)


def test_a_binding_of_another_dtype_warns():
    with pytest.warns(RefCompilerWarning, match="'args_0' is torch.int32, not torch.uint8"):
        convert(Function(lambda x: x / 255), [X.abs().byte()])


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, batch = Head(8, 8).to(DEVICE), torch.export.Dim("batch", max=4)
    program = torch.export.export(model, (X.to(DEVICE),), dynamic_shapes=[{0: batch}])
    torch.export.save(program, "model.pt2")
    return model


def test_the_commands_engine_runs_with_tensorrt_alone(model, tmp_path):
    assert cli.main(["compile", "model.pt2", "--engine", "-o", "model.plan"]) == 0
    plan = (tmp_path / "model.plan").read_bytes()
    assert b"image" in plan
    if DEVICE == "cpu":
        pytest.skip("running it needs a GPU")
    trt = library.load(True).trt
    runtime = trt.Runtime(logger := trt.Logger())
    engine = runtime.deserialize_cuda_engine(plan)
    context, image = engine.create_execution_context(), X[:2].cuda()
    assert context.set_input_shape("image", image.shape), logger
    output = torch.empty(tuple(context.get_tensor_shape("output0")), device="cuda")
    assert context.execute_v2([image.data_ptr(), output.data_ptr()])
    assert_close_at_tf32(output, model(image))


def line_of(offset):
    return f"{__file__}:{Head.forward.__code__.co_firstlineno + offset}"


@pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])
def test_time_is_traced_through_fusions_to_source_lines(ir):
    compiled = build(Head(8, 8, bias=False), X, ir=ir)
    compiled(X)
    with pytest.raises(RefCompilerError, match="runs on the simulator"):
        refcompiler.profile(compiled, [X])
    [segment] = controls.segments_run_by(compiled)
    # The built engine lists each of its kernels' metadata, as an inspector would on a GPU.
    listed = re.findall(r'layers="([^"]+)"', bytes(segment.engine.serialize()).decode("latin-1"))
    feed = [("matmul", listed[0], 2.0), ("rest", listed[-1], 1.0), ("move", "", 0.5)]
    segment.engine = engine = mock.Mock(Engine, side_effect=segment.engine)
    engine.time_layers.side_effect = lambda inputs, runs: feed * runs
    found = refcompiler.profile(compiled, [X], runs=4)
    assert found.lines == {line_of(1): 2.0, line_of(2): 1.0, "TensorRT's own": 0.5}
    assert re.search(r"1.000 ms  28.6%  rest  (softmax, sin|sin, softmax)", str(found))
    assert segment.engine is engine


@needs_gpu
def test_the_command_profiles_real_engines(model, capsys):
    assert cli.main(["profile", "model.pt2", "--option", "min_block_size=1"]) == 0
    assert re.search(rf"[1-9]\d*\.\d%  {re.escape(line_of(1))}", capsys.readouterr().out)
    refcompiler.save(build(model, X.cuda()), "model.rcm")
    assert cli.main(["profile", "model.rcm"]) == 0
    assert re.search(r"%  linear\n", capsys.readouterr().out)
