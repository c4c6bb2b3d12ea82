import copy
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx

from refcompiler import RefCompilerError
from refcompiler.partitioning import fast_partition, global_partition, grouping

from ..models import build, children

aten = torch.ops.aten
both = pytest.mark.parametrize("partition", [fast_partition, global_partition])
X, Y = torch.linspace(-1, 1, 12).view(3, 4), torch.linspace(2, 0, 12).view(3, 4)

FIVE_OPS = {
    "operators": lambda x, y: torch.mean(2 * (x - y + x) + y, dim=1),
    "functions": lambda x, y: torch.mean(
        torch.add(torch.mul(torch.add(torch.sub(x, y), x), 2), y), 1
    ),
    "methods": lambda x, y: x.sub(y).add(x).mul(2).add(y).mean(1),
    "overloads": lambda x, y: aten.mean.dim(
        aten.add.Tensor(aten.mul.Tensor(aten.add.Tensor(aten.sub.Tensor(x, y), x), 2), y), [1]
    ),
}


@both
@pytest.mark.parametrize("style", FIVE_OPS)
def test_five_ops_without_metadata_are_the_only_child(partition, style):
    traced = fx.symbolic_trace(FIVE_OPS[style])
    code = traced.code
    partitioned, summary = partition(traced)
    assert children(partitioned) == ["_run_on_acc_0"]
    assert sum(summary.segments["_run_on_acc_0"].values()) == 5
    assert torch.equal(partitioned(X, Y), traced(X, Y))
    assert traced.graph.python_code("self").src == code


@pytest.mark.parametrize("style", FIVE_OPS)
def test_an_exclusion_matches_however_the_op_is_written(style):
    traced = fx.symbolic_trace(FIVE_OPS[style])
    fast, summary = fast_partition(traced, 1, ["torch.ops.aten.mul.Tensor"])
    assert children(fast) == ["_run_on_acc_0", "_run_on_gpu_1", "_run_on_acc_2"]
    assert [reason for _, _, reason in summary.fallbacks] == ["listed in torch_executed_ops"]
    assert children(global_partition(traced, 1, [aten.mul.Tensor])[0]) == [
        "_run_on_acc_0",
        "_run_on_acc_1",
    ]


@both
def test_block_size_and_full_compilation(partition):
    traced = fx.symbolic_trace(FIVE_OPS["operators"])
    assert partition(traced, min_block_size=6)[1].segments == {}
    assert children(partition(traced, min_block_size=6, require_full_compilation=True)[0]) == [
        "_run_on_acc_0"
    ]
    with pytest.raises(RefCompilerError, match="add x 2: listed in torch_executed_ops"):
        partition(traced, torch_executed_ops=[aten.add], require_full_compilation=True)


def test_global_finds_the_largest_group_where_fast_takes_what_comes_first():
    def model(x, y):
        early = (x + 1).tanh()
        return (early * (y.sin().cos().exp())).abs()

    traced = fx.symbolic_trace(model)

    def sizes(partition):
        return [sum(ops.values()) for ops in partition(traced, 1, [aten.tanh])[1].segments.values()]

    assert sizes(fast_partition) == [4, 2]
    assert sizes(global_partition) == [1, 5]


@both
def test_nothing_moves_across_an_in_place_op(partition):
    def model(x, y):
        z = x + y
        before = z.tanh() * z
        z.add_(1)
        return before + z * 2

    traced = fx.symbolic_trace(model)
    assert torch.equal(partition(traced, 1, [aten.tanh])[0](X, Y), model(X, Y))


@both
def test_modules_weights_and_nested_outputs_survive(partition):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4))
            self.gain = torch.nn.Parameter(torch.rand(4))

        def forward(self, x, shift=2):
            return {"y": self.layers(x * self.gain) * self.gain + shift}

    model = Model()
    for graph in (fx.symbolic_trace(model), torch.export.export(model, (X,)).module()):
        partitioned = copy.deepcopy(partition(graph, min_block_size=1)[0])
        assert torch.equal(partitioned(X)["y"], model(X)["y"])


@st.composite
def graphs(draw):
    graph = fx.Graph()
    nodes = [graph.placeholder("x"), graph.placeholder("y")]
    for _ in range(draw(st.integers(1, 25))):
        op = draw(st.sampled_from([operator.add, operator.sub, torch.maximum]))
        nodes.append(
            graph.call_function(op, tuple(draw(st.sampled_from(nodes[-6:])) for _ in "ab"))
        )
    graph.output(nodes[2:])
    return fx.GraphModule({}, graph)


@both
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(traced=graphs(), block=st.integers(1, 4))
def test_invariants_on_random_graphs(partition, traced, block):
    partitioned, summary = partition(traced, block, [aten.maximum])
    torch.testing.assert_close(partitioned(X, Y), traced(X, Y), rtol=0, atol=0)
    sizes = [sum(ops.values()) for ops in summary.segments.values()]
    assert min(sizes, default=block) >= block
    assert not any("maximum" in ops for ops in summary.segments.values())
    assert sum(sizes) + len(summary.fallbacks) == len(traced.graph.nodes) - 3
    assert block > 1 or {op for op, _, _ in summary.fallbacks} <= {"maximum"}


@pytest.mark.parametrize(
    ("options", "engines"),
    [({}, 3), ({"use_fast_partitioner": False}, 3), ({"require_full_compilation": True}, 1)],
)
@pytest.mark.parametrize("place", [lambda i: i, lambda i: slice(i, i + 1)], ids=["index", "slice"])
def test_a_long_chain_of_writes_is_cut_into_several_engines(place, options, engines, monkeypatch):
    def fill(x):
        y = x.sin()
        for i, row in enumerate(x):
            y[place(i)] = row * i
        return y

    monkeypatch.setattr(grouping, "MAX_CHAINED_WRITES", 2)
    compiled = build(fill, x := X.view(6, 2), **options)
    assert (len(compiled.summary.segments), compiled.summary.fallbacks) == (engines, [])
    torch.testing.assert_close(compiled(x), fill(x))
