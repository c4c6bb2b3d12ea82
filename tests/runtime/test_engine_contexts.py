"""The order of an engine's calls to TensorRT, with a mock in place of the GPU's objects."""

from unittest import mock

import pytest
import torch

from refcompiler import RefCompilerError, RefCompilerWarning, torch_compat
from refcompiler.conversion.library import Library
from refcompiler.conversion.translate import Bindings, InputBinding, OutputBinding
from refcompiler.runtime import engine, streams


class Rig:
    """An `Engine` with one input and one output, whose contexts record their calls."""

    def __init__(self, is_dynamic):
        self.library, self.contexts = Library("tensorrt_rtx"), []
        self.library.runtime = mock.Mock()
        loaded = self.library.runtime.deserialize_cuda_engine.return_value
        loaded.device_memory_size_v2, loaded.create_execution_context = 0, self.new_context
        self.config = loaded.create_runtime_config.return_value
        bindings = Bindings(
            [InputBinding("x", 0, torch.float32, [], False)],
            [OutputBinding("y", torch.float32, torch.float32, None)],
            is_dynamic,
        )
        self.engine = engine.Engine(self.library, bindings, b"", torch.device("cpu"), mock.Mock())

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
