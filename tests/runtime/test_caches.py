"""A write to some rows of a buffer or an input happens in place, and buffers can be reached."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import refcompiler
from refcompiler import Input
from refcompiler.errors import OptionError

from ..models import DEVICE, Function, build, needs_gpu

WRITE = "refcompiler.write_rows.default"


def at(start, x):
    return torch.arange(x.shape[2], device=x.device) + start


def put(cache, index, x):
    cache[index] = x


ALL = slice(None)
IN_PLACE = {
    "index_copy": lambda cache, x, start: cache.index_copy_(2, at(start, x), x),
    "one index": lambda cache, x, start: put(cache, (ALL, ALL, start[None]), x[:, :, :1]),
    "one index from the end": lambda c, x, n: put(c, (ALL, ALL, -1 - n[None]), x[:, :, :1]),
    "slice": lambda cache, x, start: put(cache, (ALL, ALL, slice(3, 3 + x.shape[2])), x),
    "slice of another dtype": lambda c, x, n: put(c, (ALL, ALL, slice(2, 3)), x[:, :, :1].half()),
    "select": lambda cache, x, start: put(cache, (ALL, ALL, 5), x[:, :, 0]),
    "first dimension": lambda c, x, n: put(c, n[None] % 2, x[:1, :, :1].expand(1, 2, 16, 8)),
    "broadcast rows": lambda c, x, n: put(c, (ALL, ALL, n[None]), x[:1, :1, :1]),
}
COPIED = {
    "every other row": lambda cache, x, start: cache.index_copy_(2, at(0, x) * 2, x),
    "backwards": lambda cache, x, start: cache.index_copy_(2, 15 - at(0, x), x),
    "across the end": lambda cache, x, start: put(cache, (ALL, ALL, at(-1, x)), x),
    "old value read": lambda c, x, n: c.index_copy_(2, at(n, x), x + c[:, :, :1]),
    "accumulated": lambda c, x, n: c.index_put_((n[None] % 2,), x[:1, :, :1], accumulate=True),
    "one row for many": lambda cache, x, start: cache[:, :, 2:6].copy_(x[:, :, :1]),
    "a step": lambda c, x, n: put(c, (ALL, ALL, slice(0, 4, 2)), x[:, :, :1].expand(2, 2, 2, 8)),
}


class Decoder(nn.Module):
    def __init__(self, write=IN_PLACE["index_copy"]):
        super().__init__()
        self.write = write
        self.register_buffer("cache", torch.randn(2, 2, 16, 8, device=DEVICE))
        self.register_buffer("length", torch.tensor(0, device=DEVICE))

    def forward(self, x):
        self.write(self.cache, x, self.length)
        self.length += x.shape[2]
        return (self.cache * 2).cumsum(2)


def rows(length):
    return torch.randn(2, 2, length, 8, device=DEVICE)


def compiled(model, **options):
    shapes = {"min_shape": (2, 2, 1, 8), "opt_shape": (2, 2, 1, 8), "max_shape": (2, 2, 4, 8)}
    return refcompiler.compile(model, inputs=[Input(**shapes)], min_block_size=1, **options)


def assert_follows(module, model, lengths=(3, 1, 1, 1, 1, 2)):
    for x in map(rows, lengths):
        torch.testing.assert_close(module(x), model(x), atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(module.cache, model.cache, atol=0, rtol=0)


@pytest.mark.parametrize("name", IN_PLACE | COPIED)
def test_a_write_is_in_place_only_where_that_is_safe(name):
    model = Decoder((IN_PLACE | COPIED)[name])
    module = compiled(model)
    assert not module.summary.fallbacks
    [ops] = module.summary.segments.values()
    assert (WRITE in ops) == (name in IN_PLACE)
    assert_follows(module, model)


class Copies(TorchDispatchMode):
    """Counts the elements that are copied into other memory."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_copy = op in (torch.ops.aten.copy_.default, torch.ops.aten.clone.default)
        if is_copy and args[-1].data_ptr() != result.data_ptr():
            self.count += result.numel()
        return result


def step(cache, x, start):
    return cache.index_copy_(2, at(start, x), x).sum(2)


@pytest.mark.parametrize("frontend", ["export", "torch_compile"])
def test_a_cache_argument_is_never_copied(frontend):
    model, start = Function(step), torch.tensor(2)
    caches, start = [rows(1024), rows(1024)], start.to(DEVICE)
    ir = "default" if frontend == "export" else frontend
    module = refcompiler.compile(model, ir, [caches[0], rows(1), start], min_block_size=1)
    for cache in caches * 4:
        x, wanted = rows(1), cache.clone()
        torch.testing.assert_close(
            module(cache, x, start), step(wanted, x, start), atol=1e-3, rtol=0
        )
        assert torch.equal(cache, wanted)
    [graph] = refcompiler.runtime.controls.compiled_modules(module)
    with Copies() as copies:
        graph.run([cache, x, start] if frontend == "export" else _like(graph, cache, x, start), 0)
    assert copies.count < cache.numel() / 8


def _like(graph, *tensors):
    by_shape = {tuple(x.shape): x for x in tensors}
    return [by_shape[tuple(spec.sizes)] for spec in graph.convention.signature.specs]


@pytest.mark.parametrize("layout", ["transposed", "offset"])
def test_a_cache_that_an_engine_cannot_bind_is_still_written(layout):
    model, start = Function(step), torch.tensor(2)
    start = start.to(DEVICE)
    module = refcompiler.compile(model, inputs=[rows(8), rows(1), start], min_block_size=1)
    cache = rows(8).mT if layout == "transposed" else rows(9).flatten()[1:257].view(2, 2, 8, 8)
    for _ in range(4):
        x, wanted = rows(1), cache.clone()
        torch.testing.assert_close(module(cache, x, start), step(wanted, x, start))
        assert torch.equal(cache, wanted)
        start += 1


@pytest.mark.parametrize("start", [-100, 14, 2**40])
def test_a_position_out_of_range_writes_nothing_outside_the_cache(start):
    model = Function(step)
    arena, start = torch.zeros(3, 2, 2, 16, 8, device=DEVICE), torch.tensor(start, device=DEVICE)
    module = refcompiler.compile(model, inputs=[arena[1], rows(3), start], min_block_size=1)
    module(arena[1], rows(3), start)
    assert arena[1].any()
    assert not arena[::2].any()


def test_a_small_group_still_counts_the_ops_that_it_replaced():
    class Short(Decoder):
        def forward(self, x):
            self.cache[:, :, 2:3] = x
            return self.cache.relu() + 1

    [ops] = refcompiler.compile(Short(), inputs=[rows(1)]).summary.segments.values()
    assert (WRITE in ops, sum(ops.values())) == (True, 3)


def test_pytorch_does_the_write_if_its_group_is_too_small():
    module = refcompiler.compile(model := Decoder(), inputs=[rows(1)], min_block_size=99)
    assert WRITE in [op for op, _, _ in module.summary.fallbacks]
    assert_follows(module, model, [1, 1, 1])


def test_buffers_can_be_read_reset_and_assigned(tmp_path):
    module = compiled(model := Decoder())
    assert_follows(module, model)
    refcompiler.save(module, tmp_path / "decoder")
    for each in (copy.deepcopy(module), refcompiler.load(tmp_path / "decoder"), module):
        assert dict(each.named_buffers()).keys() == {"cache", "length"}
        assert int(each.length) == 9
        twin = copy.deepcopy(model)
        twin.cache = each.cache = torch.ones_like(model.cache)
        for owner in (twin, each):
            owner.length.zero_()
        assert_follows(each, twin)


def test_a_state_dict_restores_a_conversation():
    module = compiled(model := Decoder())
    assert_follows(module, model, [3])
    snapshot = copy.deepcopy(module.state_dict())
    module(rows(2))
    module.load_state_dict(snapshot)
    assert_follows(module, model, [1, 1])


def test_buffers_keep_their_paths_and_are_not_segments():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Decoder() for _ in range(11))
            self.register_buffer("scale", torch.full([8], 3.0, device=DEVICE))

        def forward(self, x):
            return F.linear(
                sum(layer(x) for layer in self.layers).lgamma() * self.scale, self.scale
            )

    module = refcompiler.compile(model := Stack(), inputs=[rows(1)])
    assert {name for name, _ in module.named_buffers()} == model.state_dict().keys() - {"scale"}
    assert all(name.startswith("_run_on_") for name, _ in module.named_children())
    module.layers[10].length = torch.tensor(4)
    assert [int(layer.length) for layer in module.layers] == [0] * 10 + [4]
    assert module.get_buffer("layers.10.length") is module.layers[-1].length
    with pytest.warns(refcompiler.RefCompilerWarning, match="assigning to scale changes no result"):
        module.scale = model.scale


@pytest.mark.parametrize("value", [None, torch.zeros(3), torch.tensor(0.0)])
def test_a_buffer_keeps_its_shape_and_dtype(value):
    module = compiled(Decoder())
    with pytest.raises(OptionError, match=r"length must stay torch.int64 of shape \[\]"):
        module.length = value


def test_buffers_that_share_memory_still_do():
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4, device=DEVICE))
            self.register_buffer("tail", self.whole[2:])

        def forward(self, x):
            self.tail.add_(x)
            return self.whole * 2

    x = torch.ones(2, device=DEVICE)
    module = refcompiler.compile(Halves(), inputs=[x], min_block_size=1)
    module.tail = x * 5
    assert module(x).tolist() == [0, 0, 12, 12]
    assert module.whole.tolist() == [0, 0, 6, 6]


@needs_gpu
def test_each_cache_gets_a_cuda_graph_that_does_not_keep_it_alive():
    model = Function(step)
    caches, start = [rows(1 << 14), rows(1 << 14)], torch.tensor(2, device=DEVICE)
    module = refcompiler.compile(model, inputs=[caches[0], rows(1), start], min_block_size=1)
    for index in [0, 1] * 3:
        module(caches[index], rows(1), start)
    assert len(module.runner.cuda_graphs.captures) == 2
    before, size = torch.cuda.memory_allocated(), caches[0].nbytes
    caches.clear()
    assert torch.cuda.memory_allocated() <= before - 2 * size


def test_a_buffer_that_is_written_through_another_object_keeps_its_name():
    class Held(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, device=DEVICE))
            self.cache = types.SimpleNamespace(total=self.total)

        def forward(self, x):
            return self.cache.total.add_(x) * 2

    x = torch.ones(2, device=DEVICE)
    module = refcompiler.compile(Held(), inputs=[x], min_block_size=1)
    module(x)
    assert module.total.tolist() == [1, 1]


def test_a_cache_in_a_list_or_a_dict_has_its_path_as_its_name():
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.past = [{"k": torch.zeros(2, device=DEVICE)} for _ in range(2)]

        def forward(self, x):
            return self.past[0]["k"].add_(x) + self.past[1]["k"].add_(x * 2)

    x = torch.ones(2, device=DEVICE)
    module = refcompiler.compile(Listed(), inputs=[x], min_block_size=1)
    module(x)
    assert [each["k"].tolist() for each in module.past] == [[1, 1], [2, 2]]


@pytest.mark.parametrize("assign", [setattr, lambda m, *pair: m.register_buffer(*pair)])
def test_a_cache_can_be_put_aside_and_brought_back(assign):
    module = compiled(model := Decoder())
    assert_follows(module, model, [2, 1, 1, 1])
    parked, empty = [module.cache, model.cache], torch.zeros_like(model.cache)
    for caches in ([empty, empty.clone()], parked):
        for owner, cache in zip((module, model), caches, strict=True):
            assign(owner, "cache", cache)
        assert_follows(module, model, [1, 1, 1])
    assert not empty.any()


def test_a_cache_of_dynamic_length_stays_in_the_engine():
    def lengths(low, high):
        return Input(min_shape=(2, 2, low, 8), opt_shape=(2, 2, low, 8), max_shape=(2, 2, high, 8))

    start, cache, x = torch.tensor(2, device=DEVICE), rows(9), rows(3)
    module = build(step, lengths(6, 12), lengths(2, 4), start)
    assert not module.summary.fallbacks
    wanted = cache.clone()
    torch.testing.assert_close((module(cache, x, start), cache), (step(wanted, x, start), wanted))


def test_a_write_to_part_of_the_batch_at_a_changing_position():
    def write(cache, x, start):
        cache[:2, start : start + x.shape[1]] = x
        return cache[:2, : start + x.shape[1]].sum(1)

    module = refcompiler.compile(write, "torch_compile", min_block_size=1)
    cache, wanted = torch.zeros(2, 3, 40, 8, device=DEVICE).unbind()
    for length, start in [(3, 0), (1, 3), (1, 4), (5, 0), (7, 6), (40, 0)]:
        x = torch.randn(2, length, 8, device=DEVICE)
        torch.testing.assert_close(
            (module(cache, x, start), cache), (write(wanted, x, start), wanted)
        )


def test_pytorch_writes_a_slice_in_place():
    module = refcompiler.compile(
        model := Decoder(IN_PLACE["slice"]), inputs=[rows(2)], min_block_size=99
    )
    assert WRITE in [op for op, _, _ in module.summary.fallbacks]
    assert_follows(module, model, [2, 2])
