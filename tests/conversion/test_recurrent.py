"""A recurrent layer of dynamic length is a loop in its model's engine."""

from functools import partial

import pytest
import torch
from torch import nn

import refcompiler
from tests.models import DEVICE, accelerated_ops, assert_close_at_tf32, build, ranged, reloaded

LAYERS = {
    "lstm": partial(nn.LSTM, 5, 8, 2, bidirectional=True),
    "lstm-projected": partial(nn.LSTM, 5, 8, 2, proj_size=3, batch_first=True),
    "gru": partial(nn.GRU, 5, 8, 2, batch_first=True, bidirectional=True, dropout=0.5),
    "tanh": partial(nn.RNN, 5, 8, bias=False, bidirectional=True),
    "relu": partial(nn.RNN, 5, 8, 2, nonlinearity="relu"),
}
ANY_LENGTH_AND_BATCH = refcompiler.Input(
    min_shape=(1, 1, 5), opt_shape=(4, 3, 5), max_shape=(20, 20, 5)
)


def draw(*shape):
    return torch.randn(shape, device=DEVICE)


@pytest.mark.parametrize("name", LAYERS)
def test_any_length_and_batch_is_one_engine(name, tmp_path):
    model = LAYERS[name]().to(DEVICE).eval()
    compiled = build(model, ANY_LENGTH_AND_BATCH, require_full_compilation=True)
    for module in (compiled, reloaded(compiled, tmp_path)):
        assert len(module.summary.segments) == 1
        for x in (draw(1, 1, 5), draw(20, 2, 5), *[draw(3, 20, 5)] * 3):  # the third is replayed
            assert_close_at_tf32(module(x), model(x))


@pytest.mark.parametrize("batch", [(), (1,)])
def test_a_stream_goes_on_from_the_state_that_it_is_given(batch):
    model, other = (nn.LSTM(5, 8, 2).to(DEVICE).eval() for _ in range(2))
    state = draw(2, *batch, 8), draw(2, *batch, 8)
    compiled = build(model, ranged(1, 4, 9, *batch, 5), state, require_full_compilation=True)
    refcompiler.refit(compiled, other)
    for length in (9, 1, 4):
        actual = compiled(x := draw(length, *batch, 5), state)
        assert_close_at_tf32(actual, other(x, state))
        state = actual[1]


def test_a_long_fixed_sequence_is_a_loop_and_a_short_one_is_unrolled():
    model = nn.GRU(5, 8).to(DEVICE).eval()
    for length, is_loop in ((600, True), (3, False)):
        compiled = build(model, x := draw(length, 2, 5), require_full_compilation=True)
        assert ("aten.gru.input" in accelerated_ops(compiled)) == is_loop
        assert_close_at_tf32(compiled(x), model(x))


@torch._dynamo.config.patch(allow_rnn=True)
def test_under_torch_compile():
    """Dynamo itself compiles again for each length."""
    model = nn.Sequential(nn.Conv1d(3, 3, 1, stride=2), nn.GRU(5, 8)).to(DEVICE).eval()

    def read(x):
        return model[1](model[0](x).permute(2, 1, 0))

    compiled = build(read, ir="torch_compile", require_full_compilation=True)
    for length in (4, 9):
        assert_close_at_tf32(compiled(x := draw(5, 3, length)), read(x))
    assert "aten.gru.input" in accelerated_ops(compiled)
