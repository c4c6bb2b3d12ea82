"""The order of an engine's calls to TensorRT, with a mock in place of the GPU's objects."""

import gc
import json
import weakref
from unittest import mock

import pytest
import torch

from refcompiler import Input, RefCompilerError, RefCompilerWarning, torch_compat
from refcompiler.conversion.library import Library
from refcompiler.conversion.translate import Bindings, InputBinding, OutputBinding
from refcompiler.conversion.workarounds import kernels
from refcompiler.runtime import controls, engine, streams

from ..models import build


class Rig:
    """An `Engine` with one input and one output, whose contexts record their calls."""

    def __init__(self, is_dynamic, streamable=0, specialises=True):
        self.library, self.contexts = Library("tensorrt_rtx"), []
        self.library.runtime = mock.Mock()
        loaded = self.library.runtime.deserialize_cuda_engine.return_value
        loaded.device_memory_size_v2, loaded.create_execution_context = 0, self.new_context
        loaded.streamable_weights_size, self.loaded = streamable, loaded
        loaded.get_weight_streaming_automatic_budget.return_value = streamable // 2
        self.config = loaded.create_runtime_config.return_value
        bindings = Bindings(
            [InputBinding("x", 0, torch.float32, [], False)],
            [OutputBinding("y", torch.float32, torch.float32, None)],
            is_dynamic,
        )
        self.engine = engine.Engine(
            self.library, bindings, b"", torch.device("cpu"), mock.Mock(), specialises
        )

    def new_context(self, config):
        context = mock.Mock()
        context.get_tensor_shape.return_value = (1,)
        context.update_device_memory_size_for_shapes.return_value = 0
        self.contexts.append(context)
        return context

    def run(self, *sizes, capturing=False):
        with mock.patch.object(torch_compat, "is_capturing", lambda: capturing):
            for size in sizes:
                self.engine([torch.ones(size)])

    def shapes_set(self):
        """For each context, the sizes that it was given."""
        return [
            [call.args[1][0] for call in context.set_input_shape.call_args_list]
            for context in self.contexts
        ]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(torch_compat, "current_device", lambda: None)
    monkeypatch.setattr(torch_compat, "is_capturing", lambda: False)
    monkeypatch.setattr(streams, "StreamLock", mock.MagicMock())
    monkeypatch.setattr(streams, "handle_of_current", lambda index: 7)
    monkeypatch.setattr(engine, "empty_strided_cuda", lambda shape, *_: torch.empty(shape))


def test_shapes_that_were_warmed_up_are_captured_without_a_change_of_shape():
    rig = Rig(is_dynamic=True)
    rig.run(2, 3, 2, 4)
    rig.run(2, 3, capturing=True)
    rig.run(2, 5)
    assert rig.shapes_set() == [[2], [3], [4], [5]]


def test_the_least_recently_used_context_is_reused_but_never_a_captured_one():
    rig = Rig(is_dynamic=True)
    rig.run(1)
    rig.run(1, capturing=True)
    rig.run(*range(2, 10), 2, 10)
    assert rig.shapes_set() == [[1], [2], [3, 10], [4], [5], [6], [7], [8], [9]]


def test_a_static_engine_keeps_one_context_after_a_refused_shape():
    rig = Rig(is_dynamic=False)
    rig.contexts[0].set_input_shape.side_effect = lambda name, shape: shape == (2,)
    rig.run(2)
    with pytest.raises(RefCompilerError, match="could not take the shape"):
        rig.run(3)
    rig.run(2)
    rig.run(2, capturing=True)
    assert rig.shapes_set() == [[2, 3, 2]]


def test_a_capture_with_no_warm_up_warns():
    rig = Rig(is_dynamic=True)
    rig.run(2)
    with pytest.warns(RefCompilerWarning, match=r"needs a plain call.*\(3,\)"):
        rig.run(3, capturing=True)


def test_an_engine_that_cannot_be_captured_is_not_enqueued_in_a_capture():
    rig = Rig(is_dynamic=True)
    [context] = rig.contexts
    context.is_stream_capturable.return_value = False
    rig.run(2)
    with pytest.raises(RefCompilerError, match="cannot capture this engine"):
        rig.run(2, capturing=True)
    rig.run(2)
    context.is_stream_capturable.assert_called_once_with(7)
    assert context.execute_async_v3.call_count == 2


def test_a_dynamic_engine_specialises_its_kernels_at_once():
    strategy = Rig(is_dynamic=True).config.dynamic_shapes_kernel_specialization_strategy
    assert strategy.name == "EAGER"


def test_a_scratch_size_of_zero_is_a_failure_only_if_the_query_logged_an_error():
    def fail():
        logger.log(logger.Severity.ERROR, "the size overflows")
        return 0

    rig = Rig(is_dynamic=True)
    logger, [context] = rig.library._logger, rig.contexts
    context.update_device_memory_size_for_shapes.side_effect = fail
    with pytest.raises(RefCompilerError, match="size its scratch memory: the size overflows"):
        rig.run(2)
    context.execute_async_v3.assert_not_called()
    context.update_device_memory_size_for_shapes.side_effect = None
    logger.log(logger.Severity.ERROR, "an earlier error")
    rig.run(2)
    context.execute_async_v3.assert_called_once()


def test_a_budget_is_shared_out_and_restored_with_no_context_alive():
    rigs = [Rig(is_dynamic=True, streamable=size) for size in (100, 301)]
    options = {"torch_executed_ops": "aten.cos", "enable_weight_streaming": True}
    module = build(lambda x: x.sin().cos().exp(), torch.ones(2), device="cpu", **options)
    for segment, rig in zip(controls.segments_run_by(module), rigs, strict=True):
        segment.engine = rig.engine
    rig.run(2, 3)
    assert rig.shapes_set() == [[2, 3]]
    rig.contexts[0].set_device_memory.assert_not_called()
    context = weakref.ref(rig.contexts.pop())
    with controls.weight_streaming(module) as streaming:
        assert (streaming.device_budget, streaming.total_device_budget) == (200, 401)
        for asked, shares in [(41, [10, 31]), (999, [100, 301]), (0, [0, 0])]:
            streaming.device_budget = asked
            assert [each.loaded.weight_streaming_budget_v2 for each in rigs] == shares
        gc.collect()
        assert context() is None
        with pytest.raises(RefCompilerError, match="0 or more"):
            streaming.device_budget = -1
    assert streaming.device_budget == 200
    rig.run(2)
    rig.run(2, capturing=True)
    with pytest.raises(RefCompilerError, match="once a CUDA graph has captured"):
        rig.engine.budget = 0


def test_layers_are_timed_on_a_context_of_their_own_after_a_warm_up():
    def run(_):
        if not isinstance(profiler := rig.contexts[1].profiler, mock.Mock):
            profiler.report_layer_time("fused", 0.5)
        return True

    rig, timed = Rig(is_dynamic=False), mock.Mock(execute_async_v3=run)
    timed.get_tensor_shape.return_value = (1,)
    rig.contexts.append(timed)
    rig.loaded.create_execution_context = lambda _: timed
    listing = json.dumps({"Layers": [{"Name": "fused", "Metadata": "[add/1]"}]})
    rig.loaded.create_engine_inspector().get_engine_information.return_value = listing
    assert rig.engine.time_layers([torch.ones(2)], 3) == [("fused", "[add/1]", 0.5)] * 3
    rig.run(2)
    rig.contexts[0].execute_async_v3.assert_called_once()


@pytest.mark.parametrize(("groups", "strategy"), [(1, "EAGER"), (2, "NONE")])
def test_a_dynamic_grouped_convolution_keeps_its_general_kernels(groups, strategy):
    shapes = {"min_shape": (1, 8, 4, 4), "opt_shape": (2, 8, 4, 4), "max_shape": (3, 8, 4, 4)}
    layer = torch.nn.Conv2d(8, 8, 3, groups=groups)
    [segment] = build(layer, Input(shapes), device="cpu").children()
    rig = Rig(True, specialises=kernels.may_specialise(segment.source, Library("tensorrt_rtx")))
    assert rig.config.dynamic_shapes_kernel_specialization_strategy.name == strategy
