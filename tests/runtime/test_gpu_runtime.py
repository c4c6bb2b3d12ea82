"""Streams, threads and CUDA graphs, on real engines."""

import concurrent.futures
import gc
from unittest import mock

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.runtime import cuda_graphs, engine, runners, streams

from ..models import assert_close_at_tf32, build, conv_net, needs_gpu, ranged

pytestmark = needs_gpu
with_and_without_graphs = pytest.mark.parametrize("use_cuda_graphs", [True, False])


def affine(x):
    return x * 2 + 1


def long_chain(x):
    """Too many kernels to be enqueued plainly."""
    for _ in range(4):
        x = x.flip(0) - x.amax()
    return x


def whole_numbers(*shape):
    return torch.randint(-99, 99, shape, device="cuda").float()


def captures(module):
    return len(module.runner.cuda_graphs.captures)


def test_convolution_runs_on_an_engine():
    model, x = conv_net().cuda(), torch.randn(2, 3, 8, 8, device="cuda")
    compiled = build(model, x)
    assert_close_at_tf32(compiled(x), model(x))
    assert "executor=tensorrt" in repr(compiled)


@pytest.mark.parametrize("exported", [False, True])
def test_a_cpu_model_is_compiled_for_the_gpu_and_left_where_it_is(exported):
    model, x = conv_net(), torch.randn(2, 3, 8, 8)
    source = torch.export.export(model, (x,)) if exported else model
    compiled = refcompiler.compile(source, inputs=[x], device="cuda", min_block_size=1)
    assert_close_at_tf32(compiled(x.cuda()).cpu(), model(x))
    assert not any(tensor.is_cuda for tensor in [*model.parameters(), *source.parameters()])
    with pytest.raises(
        RefCompilerError, match="'input' has device cpu, but was compiled for cuda:0"
    ):
        compiled(x)


def test_a_shape_is_captured_on_its_second_call():
    compiled = build(affine, ranged(1, 2, 8, 4))
    counts = []
    for size in (2, 3, 2, 2, 3, 1, 2):
        x = whole_numbers(size, 4)
        assert torch.equal(compiled(x), affine(x))
        counts.append(captures(compiled))
    assert counts == [0, 0, 1, 1, 2, 2, 2]


def test_the_cache_of_graphs_is_bounded_and_makes_way_for_new_traffic():
    compiled = build(affine, ranged(1, 2, 64, 4))
    for size in [*range(1, 13)] * 3 + [40] * 200 + [*range(1, 13)]:
        x = whole_numbers(size, 4)
        assert torch.equal(compiled(x), affine(x))
        assert captures(compiled) <= cuda_graphs.MAX_GRAPHS
    assert any(key[0][0] == (40, 4) for key in compiled.runner.cuda_graphs.captures)


@with_and_without_graphs
@pytest.mark.parametrize("model", [affine, long_chain])
def test_work_is_ordered_on_the_callers_stream(use_cuda_graphs, model):
    compiled = build(model, whole_numbers(256), use_cuda_graphs=use_cuda_graphs)
    for stream in [torch.cuda.Stream(), torch.cuda.default_stream()] * 3:
        x, values = torch.zeros(256, device="cuda"), whole_numbers(256)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # an engine on any other stream would still read zeros
            result = compiled(x.copy_(values)) + 0
        stream.synchronize()
        assert torch.equal(result, model(values))


@pytest.mark.parametrize("kind", ["replayed", "enqueued", "small"])
def test_eight_threads_on_their_own_streams_make_ten_thousand_calls(kind):
    def scan(x):
        return (x * 2).cumsum(1).flip(0) - x

    model, sizes = (affine, [2]) if kind == "small" else (scan, [1, 2, 3])
    example = whole_numbers(2, 4096) if kind == "small" else ranged(1, 2, 8, 4096)
    compiled = build(model, example, use_cuda_graphs=kind != "enqueued")
    batches = [[whole_numbers(n, 4096) for n in sizes * 5] for _ in range(8)]
    torch.cuda.synchronize()

    def work(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            wrong, expected = torch.zeros((), device="cuda"), list(map(model, batch))
            for call in range(1250):
                index = call % len(batch)
                wrong += (compiled(batch[index]) != expected[index]).any()
            return wrong.item()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, batches)) == [0] * 8


def test_a_small_engine_is_enqueued_on_the_callers_own_tensors():
    compiled = build(lambda unused, x, y: (y - x, x * 2), *whole_numbers(3, 8, 8))
    assert type(compiled.runner) is runners.SingleEngineRunner
    unused, x, y = whole_numbers(3, 8, 8)
    misaligned = whole_numbers(65)[1:].view(8, 8)
    for given in (x, x.T, misaligned, x[:1].expand(8, 8), x._neg_view(), x):
        torch.testing.assert_close(compiled(unused, given, y), (y - given, given * 2))


def test_a_segment_that_is_called_by_itself_refuses_another_shape():
    segment = build(affine, whole_numbers(64))._run_on_acc_0
    x = whole_numbers(64)
    assert torch.equal(segment(x)[0], affine(x))
    with pytest.raises(RefCompilerError, match=r"could not take the shape \(3,\)"):
        segment(x[:3])
    assert torch.equal(segment(x)[0], affine(x))


def test_the_torch_compile_door_drops_an_early_result_if_the_weights_changed():
    model, x = nn.Linear(8, 8, bias=False).cuda(), whole_numbers(8, 8)
    model.weight.copy_(torch.eye(8))
    compiled = torch.compile(lambda x: long_chain(model(x)), backend="refcompiler")
    for _ in range(2):
        for _ in range(4):
            assert torch.equal(compiled(x), long_chain(model(x)))
        model.weight.mul_(2)


def test_a_lack_of_memory_is_named_and_leaves_the_module_usable():
    compiled = build(lambda x: x[:, None] * x, ranged(1, 4, 1 << 15))
    x, total = whole_numbers(4), torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / total)
    try:
        for _ in range(3):  # plainly, and then while capturing
            with pytest.raises(RefCompilerError, match="ran out of memory while running") as caught:
                compiled(whole_numbers(1 << 14))
        with pytest.raises(RefCompilerError, match="ran out of memory while compiling"):
            build(nn.Linear(1 << 13, 1 << 14), torch.ones(1, 1 << 13), device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    for _ in range(3):
        assert torch.equal(compiled(x), x[:, None] * x)
    assert captures(compiled) == 1


@pytest.mark.parametrize("warm_calls", [1, 3])
@pytest.mark.parametrize("dynamic", [False, True])
def test_inside_a_callers_own_capture(dynamic, warm_calls):
    x = whole_numbers(2, 4)
    compiled = build(affine, ranged(1, 2, 8, 4) if dynamic else x)
    for _ in range(warm_calls):
        compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x)
    other = whole_numbers(5 if dynamic else 2, 4)
    assert torch.equal(compiled(other), affine(other))
    x.copy_(whole_numbers(2, 4))
    graph.replay()
    assert torch.equal(result, affine(x))


def test_a_caller_warms_up_several_shapes_and_then_captures_each():
    compiled = build(long_chain, ranged(1, 2, 8, 4))
    inputs, recorded = [whole_numbers(size, 4) for size in (2, 3, 5)], []
    for x in inputs:
        compiled(x)
    with mock.patch.object(engine.Engine, "_set_shapes") as set_shapes:
        for x in inputs:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                recorded.append((x, graph, compiled(x)))
    set_shapes.assert_not_called()
    for x, graph, result in recorded:
        x.copy_(whole_numbers(*x.shape))
        graph.replay()
        assert torch.equal(result, long_chain(x))


def test_a_dynamic_engine_of_a_wide_range_is_captured_and_stays_right():
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256)).cuda()
    compiled = build(model, ranged(1, 4, 1 << 18, 256))
    for size in [3, 70, 500] * 20:
        x = torch.randn(size, 256, device="cuda")
        assert_close_at_tf32(compiled(x), model(x))
    assert captures(compiled) == 3


def test_each_graph_has_a_cublas_workspace_that_nothing_else_frees():
    def model(x, y):
        return (x @ y) * 2  # so long a sum is split, and its parts go to the workspace

    def operands():
        return [whole_numbers(*shape).sign() for shape in [(32, 1 << 16), (1 << 16, 32)]]

    kept, dropped = (
        build(model, *operands(), torch_executed_ops=["aten.mm", "aten.matmul"]) for _ in range(2)
    )
    args = operands()
    for _ in range(3):
        dropped(*args), kept(*args)
    assert captures(kept) == captures(dropped) == 1
    # A workspace outside the graphs' own pools would still be allocated on the capture stream.
    side = streams._side_stream(args[0].device).cuda_stream
    shared = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if segment["stream"] == side and block["state"] == "active_allocated"
        if tuple(segment["segment_pool_id"]) == (0, 0) and block["size"] >= 1 << 20
    ]
    assert shared == []
    del dropped
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # as Inductor does, and as torch 2.12 just has
    torch.cuda.empty_cache()
    for _ in range(3):
        args = operands()
        assert torch.equal(kept(*args), model(*args))


def test_the_graph_that_drops_a_workspace_on_later_torch_can_be_captured(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_GRAPHS_DROP_WORKSPACES", True)
    compiled = build(lambda x: (x * 2).abs(), whole_numbers(8), torch_executed_ops=["aten.abs"])
    for x in whole_numbers(4, 8):
        assert torch.equal(compiled(x), (x * 2).abs())
    assert captures(compiled) == 1


def test_a_failed_capture_warns_and_leaves_the_gpu_usable():
    cache = cuda_graphs.CudaGraphCache(lambda x: [x * x.sum().item()], torch.device("cuda", 0))
    x = torch.ones(3, device="cuda")
    cache(x)
    with pytest.warns(RefCompilerWarning, match="capture failed"):
        assert cache(x)[0].tolist() == [3, 3, 3]
    assert cache(2 * x)[0].tolist() == [12, 12, 12]
    assert torch.rand(100, device="cuda").std() > 0.1


@pytest.mark.parametrize(
    "model",
    [lambda x: long_chain(x)[x > 0].sum() + x, lambda x: long_chain(x) + torch.randint_like(x, 9)],
    ids=["synchronises", "random"],
)
def test_only_the_engines_are_captured_around_an_op_that_cannot_be(model):
    compiled = build(model, whole_numbers(64))
    for seed in range(4):
        x = whole_numbers(64)
        results = [(torch.manual_seed(seed), function(x))[1] for function in (compiled, model)]
        assert torch.equal(*results)
    assert type(compiled.runner) is runners.GraphRunner
    caches = [getattr(child, "_cuda_graphs", None) for child in compiled.children()]
    assert [len(cache.captures) for cache in caches if cache] == [1]


def test_pytorch_segments_are_captured_with_the_engines():
    def model(x):
        return (x * 2).abs() + 1

    compiled = build(model, whole_numbers(8), torch_executed_ops=["aten.abs"])
    for x in whole_numbers(4, 8):
        assert torch.equal(compiled(x), model(x))
    assert captures(compiled) == 1


def test_captured_under_inference_mode_and_called_outside_it():
    x = whole_numbers(256)
    compiled = build(long_chain, x)
    with torch.inference_mode():
        for _ in range(3):
            compiled(x)
    with torch.enable_grad(), pytest.warns(RefCompilerWarning, match="requires a gradient"):
        assert torch.equal(compiled((x + 1).requires_grad_()), long_chain(x + 1))
    assert captures(compiled) == 1


def test_disable_tf32_overrules_pytorchs_own_switches(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Linear(64, 64)).cuda()
    x = torch.randn(8, 64, 66, 66, device="cuda")
    compiled = build(model, x, disable_tf32=True)
    exact = model.double()(x.double())
    for _ in range(3):
        assert (compiled(x) - exact).norm() / exact.norm() < 2e-6
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_dropping_a_module_frees_its_buffers():
    x = whole_numbers(1 << 20)
    gc.collect()
    before = torch.cuda.memory_allocated()
    compiled = build(long_chain, x)
    for _ in range(3):
        compiled(x)
    assert torch.cuda.memory_allocated() >= before + 2 * x.nbytes
    del compiled
    gc.collect()
    assert torch.cuda.memory_allocated() < before + x.nbytes
