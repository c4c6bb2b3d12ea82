from unittest import mock

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import Input, RefCompilerError
from refcompiler.errors import LimitError
from refcompiler.options import limits

from ..models import Function, build, conv_net, ranged


def input_shapes(program):
    """Each tensor input's sizes: an int, or the symbol with its bounds."""

    def size(found):
        if isinstance(found, int):
            return found
        bounds = program.range_constraints[found.node.expr]
        return found.node.expr, bounds.lower, bounds.upper

    nodes = [n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs]
    examples = [node.meta["val"] for node in nodes]
    return [list(map(size, x.shape)) for x in examples if isinstance(x, torch.Tensor)]


def test_only_dimensions_with_a_range_are_dynamic():
    spec = Input(min_shape=(2, 3, 8, 8), opt_shape=(4, 3, 8, 9), max_shape=(6, 3, 8, 12))
    [[batch, channels, height, width]] = input_shapes(refcompiler.trace(conv_net(), [spec]))
    assert (batch[1:], channels, height, width[1:]) == ((2, 6), 3, 8, (8, 12))


@pytest.mark.parametrize("bounds", [(1, 1, 4), (1, 3, 4), (1, 1, 2), (1, 2, 2), (0, 1, 4)])
def test_a_min_or_opt_of_one_stays_dynamic(bounds):
    program = refcompiler.trace(Function(torch.sin), [ranged(*bounds, 3)])
    assert input_shapes(program)[0][0][1:] == (bounds[0], bounds[2])
    for size in bounds:
        assert program.module()(torch.ones(size, 3)).shape == (size, 3)


def test_dimensions_are_tied_only_where_the_model_ties_them():
    model = Function(lambda x, y, z: (x + y, z * 2))
    x, y, z = (
        shape[0] for shape in input_shapes(refcompiler.trace(model, [ranged(2, 4, 8, 3)] * 3))
    )
    assert x == y
    assert x[0] != z[0]


def test_a_relation_between_inputs_survives_an_opt_of_one():
    model = Function(lambda x, y: torch.cat([x, x]) + y)
    compiled = refcompiler.compile(
        model, inputs=[ranged(1, 1, 4), ranged(2, 2, 8)], device="cpu", min_block_size=1
    )
    assert compiled(torch.ones(1), torch.ones(2)).tolist() == [2, 2]
    assert compiled(torch.ones(3), torch.ones(6)).tolist() == [2] * 6


def test_nested_keyword_and_plain_inputs():
    model = Function(
        lambda pair, scale, *, extra, flag: pair[0] * scale + pair[1] + extra["b"] * flag
    )
    program = refcompiler.dynamo.trace(
        model,
        [(ranged(1, 2, 5, 3), torch.ones(3)), 2.0],
        kwarg_inputs={"extra": {"b": Input((1,))}, "flag": True},
    )
    result = program.module()(
        (torch.ones(5, 3), torch.ones(3)), 2.0, extra={"b": torch.ones(1)}, flag=True
    )
    assert torch.equal(result, torch.full((5, 3), 4.0))


def test_one_tensor_given_for_two_inputs_stays_two_inputs():
    x = torch.ones(2)
    assert refcompiler.trace(Function(torch.sub), [x, x]).module()(3 * x, x).tolist() == [2, 2]


def test_experimental_decompositions_and_debug(capsys):
    def ops(**options):
        program = refcompiler.trace(nn.SiLU(), [torch.ones(2)], device="cpu", **options)
        return {str(node.target) for node in program.graph.nodes if node.op == "call_function"}

    assert ops() == {"aten.silu.default"}
    assert "aten.sigmoid.default" in ops(enable_experimental_decompositions=True, debug=True)
    assert "aten.sigmoid.default" in capsys.readouterr().err


def test_a_model_that_fixes_a_dynamic_dimension_says_so():
    with pytest.raises(RefCompilerError, match=r"(?s)constant.*could not capture Linear"):
        refcompiler.trace(nn.Linear(4, 2), [ranged(2, 4, 8)])


def test_data_dependent_control_flow_points_to_torch_compile():
    with pytest.raises(RefCompilerError, match="ir='torch_compile'"):
        refcompiler.trace(Function(lambda x: x if x.sum() > 0 else -x), [torch.ones(2)])


@pytest.mark.parametrize(
    ("dtype", "domain", "values"),
    [
        (torch.bool, None, {False, True}),
        (torch.int64, None, {0, 1}),
        (torch.int32, (-1, 2), {-1, 0, 1}),
        (torch.uint8, (253.5, 999), {254, 255}),
        (torch.bfloat16, (256, 260), {256, 258}),
    ],
)
def test_example_tensors_suit_their_dtype_and_domain(dtype, domain, values):
    example = Input((40, 10), dtype=dtype, tensor_domain=domain).example_tensor()
    assert (example.dtype, example.shape) == (dtype, (40, 10))
    assert set(example.flatten().tolist()) == values


def test_drawing_examples_leaves_the_random_stream_alone():
    state = torch.get_rng_state()
    assert ranged(1, 2, 3, 4).example_tensor("max_shape").shape == (3, 4)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give shape, or all of"),
        ({"min_shape": (1,), "max_shape": (2,)}, "give shape, or all of"),
        ({"shape": (1,), "min_shape": (1,)}, "not both"),
        ({"shape": (-1, 3)}, "negative size"),
        ({"shape": (1.5,)}, "sequence of integers"),
        ({"shape": (1,), "dtype": "half"}, "must be a torch.dtype"),
        ({"shape": (1,), "tensor_domain": (2, 1)}, "low < high"),
        (
            {"shape": (1,), "dtype": torch.int32, "tensor_domain": (0.2, 0.8)},
            "holds no torch.int32",
        ),
        ({"min_shape": (1,), "opt_shape": (1, 2), "max_shape": (2,)}, "differ in rank"),
        (
            {"min_shape": (1, 5), "opt_shape": (1, 4), "max_shape": (1, 3)},
            "dimension 1 needs min <=",
        ),
    ],
)
def test_a_bad_input_is_named(arguments, message):
    with pytest.raises(RefCompilerError, match=f"Input 'image': .*{message}"):
        Input(**arguments, name="image")


def test_a_long_graph_is_counted_before_it_is_traced_to_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 200)
    traced = mock.Mock()

    def chain(length):
        def function(x):
            for _ in range(length):
                x = x + 1
                if torch.compiler.is_exporting():
                    traced()
            return x

        return function

    with pytest.raises(LimitError, match="the limit is 200"):
        build(chain(1000), torch.zeros(2))
    assert traced.call_count < 25
    assert build(chain(100), torch.zeros(2))(torch.zeros(2)).tolist() == [100, 100]
