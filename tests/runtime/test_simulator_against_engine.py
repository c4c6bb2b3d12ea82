"""Each kind of layer, written by hand, gives the same result on the simulator and on the engine."""

import math

import pytest
import torch
import torch.nn.functional as F

from refcompiler.conversion import builder, library
from refcompiler.conversion.network import Network
from refcompiler.conversion.translate import Bindings, InputBinding, OutputBinding, Translation
from refcompiler.conversion.value import Value
from refcompiler.options.settings import Settings
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.runtime.simulator import layers
from refcompiler.runtime.simulator.interpreter import Simulator

from ..models import needs_gpu

generator = torch.Generator().manual_seed(0)
X, Y = (torch.randn(2, 4, 6, 8, generator=generator) for _ in range(2))
KERNEL = torch.randn(6, 2, 3, 2, generator=generator)
WHOLE, DIVISORS = torch.tensor([7, -7, 7, -7, 2**53 + 1]), torch.tensor([2, 2, -2, -2, 3])
PICKS = torch.tensor([[3, 0], [-1, 9]])
STEPS = torch.randint(-8, 8, (32, 64), generator=generator).float()
GROUP_SCALES = torch.randint(1, 5, (32, 2), generator=generator).float()
NAN = math.nan


def matmul(net, left, right):
    plain, transposed = net.trt.MatrixOperation.NONE, net.trt.MatrixOperation.TRANSPOSE
    return net.layer("matrix_multiply", left, plain, right, transposed)


def convolution(net, x):
    kernel, bias = KERNEL.to(x.dtype), KERNEL[:, 0, 0, 0].to(x.dtype)
    settings = {"stride_nd": (2, 1), "padding_nd": (1, 0), "dilation_nd": (1, 2), "num_groups": 2}
    return net.layer("convolution_nd", x, 6, (3, 2), kernel, bias, **settings)


def convolution_of_inputs(net, x, kernel, bias):
    layer = net.add("convolution_nd", x, 6, (3, 2), net.trt.Weights(), None, num_groups=2)
    net.set_input(layer, 1, kernel)
    net.set_input(layer, 2, bias)
    return net.output_of(layer)


def deconvolution(net, x):
    kernel = KERNEL[:4].to(x.dtype)
    x = x.widened() if x.dtype == torch.bfloat16 else x  # in which the layer does not build
    settings = {"stride_nd": (2, 3), "padding_nd": (1, 0), "num_groups": 2}
    weights = kernel.to(x.dtype), kernel[:, 0, 0, 0].to(x.dtype)
    result = net.layer("deconvolution_nd", x, 4, (3, 2), *weights, **settings)
    return result.to(kernel.dtype)


def kv_cache_update(net, cache, rows, starts):
    net.written[cache] = net.layer(
        "kv_cache_update", cache, rows, starts, net.trt.KVCacheMode.LINEAR
    )
    return net.written[cache]


def rounded_to(dtype):
    return lambda net, x: net.dequantize(net.quantize(x, dtype), x.dtype)


def narrow_matmul(dtype):
    def write(net, x):
        weight = net.layer("constant", STEPS.shape, STEPS.to(dtype))
        return matmul(net, rounded_to(dtype)(net, x), net.dequantize(weight, x.dtype))

    return write


def int4_matmul(net, x):
    nibbles = STEPS.to(torch.int8).view(torch.uint8) % 16
    packed = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).view(library.INT4)
    weight, scale = net.layer("constant", STEPS.shape, packed), Value(net, GROUP_SCALES.half())
    weight = net.layer("dequantize", weight, scale, net.trt.float16, axis=1)
    return matmul(net, x, weight)


def ranking(op, output):
    def write(net, x):
        layer = net.add("topk", x, getattr(net.trt.TopKOperation, op), 4, 1 << (x.rank - 1))
        return Value(net, layer.get_output(output))

    return write


def pooling(kind, **attributes):
    attributes.update(stride_nd=(2, 2), padding_nd=(1, 1))
    return lambda net, x: net.layer(
        "pooling_nd", x, getattr(net.trt.PoolingType, kind), (3, 3), **attributes
    )


def normalization(net, x):
    scale, bias = (Value(net, weights[:1, :1, :1].to(x.dtype)) for weights in (X, Y))
    kind = (
        "normalization_v2" if hasattr(net.definition, "add_normalization_v2") else "normalization"
    )
    return net.layer(kind, x, scale, bias, 1 << 3, epsilon=0.1)


def last_size(net, x):
    return net.layer("gather", net.layer("shape", x), net.constant(3), 0)


def running_sum(net, x):
    axis = net.constant(x.rank - 1, torch.int32)
    return net.layer("cumulative", x, axis, net.trt.CumulativeOperation.SUM, False, False)


def looped_sum(kind, backwards):
    def write(net, x):
        loop, count = net.definition.add_loop(), net.constant(x.dims[1], torch.int32)
        net.add("trip_limit", count, net.trt.TripLimit.COUNT, loop=loop)
        carrier = net.add("recurrence", Value(net, torch.zeros(2, 6, 8)), loop=loop)
        before = net.output_of(carrier)
        net.set_input(carrier, 1, before + net.layer("iterator", x, 1, backwards, loop=loop))
        writer = net.add("loop_output", before, getattr(net.trt.LoopOutput, kind), 1, loop=loop)
        if kind != "LAST_VALUE":
            net.set_input(writer, 1, count)
        return net.output_of(writer)

    return write


# Name: how to write the layer, its inputs, and the result that TensorRT's rules give.
FLOAT_PROBES = {
    "constant": (lambda net, x: x + Value(net, Y.to(x.dtype)), [X], X + Y),
    "select": (lambda net, x, y: net.where(x > y, x, y), [X, Y], X.maximum(Y)),
    "shuffle": (
        lambda net, x: x.permute([2, 0, 3, 1]).reshape([12, 32]),
        [X],
        X.permute(2, 0, 3, 1).reshape(12, 32),
    ),
    "slice": (
        lambda net, x: x.slice([1, 3, 0, 1], [1, 4, 2, 3], [1, -1, 0, 3]),
        [X],
        X[1:, :, [0, 0], 1::3].flip(1),
    ),
    "pad": (
        lambda net, x: x.pad([0, 0, -1, 2], [2, 4, 9, 6], 5),
        [X],
        F.pad(X, (-2, 0, 1, 2), value=5),
    ),
    "concatenation": (lambda net, x, y: net.concatenate([x, y], 2), [X, Y], torch.cat([X, Y], 2)),
    "softmax": (lambda net, x: net.softmax(x, 3), [X], X.softmax(3)),
    "normalization": (normalization, [X], F.layer_norm(X, [8], X[0, 0, 0], Y[0, 0, 0], 0.1)),
    "matrix_multiply": (matmul, [X, Y], X @ Y.mT),
    "convolution": (
        convolution,
        [X],
        F.conv2d(X, KERNEL, KERNEL[:, 0, 0, 0], (2, 1), (1, 0), (1, 2), 2),
    ),
    "deconvolution": (
        deconvolution,
        [X],
        F.conv_transpose2d(X, KERNEL[:4], KERNEL[:4, 0, 0, 0], (2, 3), (1, 0), groups=2),
    ),
    "resize": (
        lambda net, x: net.layer("resize", x, scales=[1, 1, 2, 4]),
        [X],
        F.interpolate(X, scale_factor=(2, 4)),
    ),
    "topk": (ranking("MAX", 0), [X], X.topk(4).values),
    "max-pool": (pooling("MAX"), [X], F.max_pool2d(X, 3, 2, 1)),
    "average-pool": (
        pooling("AVERAGE", average_count_excludes_padding=False),
        [X],
        F.avg_pool2d(X, 3, 2, 1),
    ),
    "average-pool-inside": (
        pooling("AVERAGE"),
        [X],
        F.avg_pool2d(X, 3, 2, 1, count_include_pad=False),
    ),
}
for op, function in {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": torch.div,
    "POW": torch.pow,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
}.items():
    operands = [X.abs() + 0.5, Y[:1, :, :1]]
    FLOAT_PROBES[op] = (
        lambda net, x, y, op=op: net.elementwise(op, x, y),
        operands,
        function(*operands),
    )
for op in (
    "EXP",
    "LOG",
    "SQRT",
    "RECIP",
    "ABS",
    "NEG",
    "SIN",
    "COS",
    "ERF",
    "FLOOR",
    "CEIL",
    "ROUND",
):
    operand = (X * 4).round().abs() / 4 + 0.25
    function = getattr(torch, op.lower().replace("recip", "reciprocal"))
    FLOAT_PROBES[op] = (lambda net, x, op=op: net.unary(op, x), [operand], function(operand))
for op in ("TAN", "ASIN", "ACOS", "ATAN", "SINH", "COSH", "ASINH", "ACOSH", "ATANH", "SIGN"):
    operand = (X * 8).round().clamp(-14, 14) / 16 + 2 * (op == "ACOSH")
    result = getattr(torch, op.lower())(operand)
    FLOAT_PROBES[op] = (lambda net, x, op=op: net.unary(op, x), [operand], result)
for op, result in {
    "RELU": X.relu(),
    "SIGMOID": X.sigmoid(),
    "TANH": X.tanh(),
    "GELU_ERF": F.gelu(X),
    "GELU_TANH": F.gelu(X, approximate="tanh"),
}.items():
    FLOAT_PROBES[op] = (lambda net, x, op=op: net.activation(op, x), [X], result)
FLOAT_PROBES["HARD_SIGMOID"] = (
    lambda net, x: net.activation("HARD_SIGMOID", x, alpha=0.5, beta=0.25),
    [X],
    (X / 2 + 0.25).clamp(0, 1),
)
for op, function in {
    "SUM": torch.sum,
    "AVG": torch.mean,
    "MAX": torch.amax,
    "MIN": torch.amin,
}.items():
    FLOAT_PROBES[f"reduce-{op}"] = (
        lambda net, x, op=op: net.reduce(op, x, [0, 2], True),
        [X],
        function(X, (0, 2), True),
    )

SPECIAL = torch.tensor([NAN, math.inf, -0.5, 0.0])
EXACT_PROBES = {
    "integer-DIV": (
        lambda net, x, y: x / y,
        [WHOLE, DIVISORS],
        torch.tensor([3, -3, -3, 3, (2**53 + 1) // 3]),
    ),
    "integer-FLOOR_DIV": (lambda net, x, y: x // y, [WHOLE, DIVISORS], WHOLE // DIVISORS),
    "float-FLOOR_DIV": (lambda net, x: x // 0.1, [torch.ones(1)], torch.tensor([10.0])),
    "compare": (
        lambda net, x, y: (~x.equals(7) & (y > 0)) | (x < y),
        [WHOLE, DIVISORS],
        torch.tensor([False, True, False, True, True]),
    ),
    "logic": (lambda net, x, y: (x < y) ^ x.equals(-7) ^ (y > 2), [WHOLE, DIVISORS], DIVISORS > 2),
    "cast-to-int": (lambda net, x: x.to(torch.int32), [X * 3], (X * 3).trunc().int()),
    "cast-saturates": (
        lambda net, x: x.to(torch.int32),
        [torch.tensor([NAN, math.inf, -1e30, 5e9])],
        torch.tensor([0, 2**31 - 1, -(2**31), 2**31 - 1], dtype=torch.int32),
    ),
    "cast-saturates-in-int64": (
        lambda net, x: x.to(torch.int64),
        [torch.tensor([NAN, math.inf, -1e30, 5e9])],
        torch.tensor([-(2**63), 2**63 - 1, -(2**63), 5 * 10**9]),
    ),
    "int8-rounds-to-even-and-saturates": (
        rounded_to(torch.int8),
        [torch.tensor([0.5, 1.5, -2.5, 2.6, 127.6, -1e3, math.inf])],
        torch.tensor([0.0, 2, -2, 3, 127, -128, 127]),
    ),
    "float8-rounds-to-even-and-saturates": (
        rounded_to(torch.float8_e4m3fn),
        [torch.tensor([17, 19, 2**-9, 2**-10, 465, -math.inf, NAN])],
        torch.tensor([16, 20, 2**-9, 0, 448, -448, NAN]),
    ),
    "int8-matmul": (narrow_matmul(torch.int8), [STEPS * 15], STEPS * 15 @ STEPS.T),
    "float8-matmul": (narrow_matmul(torch.float8_e4m3fn), [STEPS], STEPS @ STEPS.T),
    "int4-matmul": (
        int4_matmul,
        [STEPS.sign().half()],
        (STEPS.sign() @ (STEPS * GROUP_SCALES.repeat_interleave(32, 1)).T).half(),
    ),
    "sign-keeps-nan": (
        lambda net, x: net.unary("SIGN", x),
        [SPECIAL],
        torch.tensor([NAN, 1, -1, 0]),
    ),
    "product-wraps": (
        lambda net, x: net.reduce("PROD", x, [0], True),
        [WHOLE],
        WHOLE.prod(0, True),
    ),
    "topk-is-stable": (ranking("MIN", 1), [WHOLE[None]], torch.tensor([[1, 3, 0, 2]]).int()),
    "topk-skips-nan": (
        ranking("MAX", 1),
        [torch.tensor([[1, NAN, 3, math.inf, 3]])],
        torch.tensor([[3, 2, 4, 0]]).int(),
    ),
    "scatter": (
        lambda net, x, i, y: net.layer("scatter", x, i, y, net.trt.ScatterMode.ND),
        [WHOLE, torch.tensor([[3], [0]]), DIVISORS[-2:]],
        torch.tensor([3, -7, 7, -2, 2**53 + 1]),
    ),
    "kv_cache_update": (
        kv_cache_update,
        [X.clone(), Y[:, :, :2], torch.tensor([4, 0]).int()],
        torch.stack(
            [X[0].slice_scatter(Y[0, :, :2], 1, 4), X[1].slice_scatter(Y[1, :, :2], 1, 0, 2)]
        ),
    ),
    "cast-to-bool": (
        lambda net, x: x.to(torch.bool),
        [SPECIAL],
        torch.tensor([True] * 3 + [False]),
    ),
    "ISNAN": (lambda net, x: net.unary("ISNAN", x), [SPECIAL], SPECIAL.isnan()),
    "ISINF": (lambda net, x: net.unary("ISINF", x), [SPECIAL], SPECIAL.isinf()),
    "relu-keeps-nan": (lambda net, x: net.activation("RELU", x), [SPECIAL], SPECIAL.relu()),
    "max-drops-nan": (
        lambda net, x: net.elementwise("MAX", 1, x),
        [SPECIAL],
        torch.tensor([1, math.inf, 1, 1]),
    ),
    "pool-drops-nan": (
        pooling("MAX"),
        [torch.tensor([[[[NAN, 1.0], [-2, 0]]]])],
        torch.ones(1, 1, 1, 1),
    ),
    "gather": (
        lambda net, x, i: net.layer("gather", x, i, 0),
        [WHOLE, PICKS],
        torch.tensor([[-7, 7], [2**53 + 1, 0]]),
    ),
    "gather-elements": (
        lambda net, x, i: net.layer("gather_v2", x, i, net.trt.GatherMode.ELEMENT, axis=1),
        [X[0, 0, :2], PICKS % 4],
        X[0, 0, :2].gather(1, PICKS % 4),
    ),
    "shape-and-fill": (lambda net, x: net.iota(last_size(net, x)), [X], torch.arange(8)),
    "static-fill": (
        lambda net, x: (
            x
            + net.layer(
                "fill", (4,), net.trt.FillOperation.LINSPACE, net.trt.float32, alpha=1.5, beta=-2.0
            )
        ),
        [torch.zeros(4)],
        torch.tensor([1.5, -0.5, -2.5, -4.5]),
    ),
    "numpy-weights": (
        lambda net, x: x + net.layer("constant", (5,), DIVISORS.numpy()),
        [WHOLE],
        WHOLE + DIVISORS,
    ),
    "convolution-of-inputs": (
        convolution_of_inputs,
        [X.round(), KERNEL.round(), torch.arange(6.0)],
        F.conv2d(X.round(), KERNEL.round(), torch.arange(6.0), groups=2),
    ),
    "cumulative": (running_sum, [WHOLE], WHOLE.cumsum(0)),
    "loop-last": (looped_sum("LAST_VALUE", False), [R := X.round()], R.sum(1)),
    "loop-each": (looped_sum("CONCATENATE", False), [R], R.cumsum(1) - R),
    "loop-reversed": (looped_sum("REVERSE", True), [R], R.sum(1, True) - R.cumsum(1)),
    "tf32-operands": (
        matmul,
        [torch.full((64, 64), 1 + 2**-12), torch.eye(64)],
        torch.ones(64, 64),
    ),
    "float16-sum-overflows": (
        matmul,
        [
            torch.tensor([1e3, -1e3]).repeat_interleave(128).repeat(64, 1).half(),
            torch.ones(64, 256).half(),
        ],
        torch.full((64, 64), math.inf).half(),
    ),
}

PROBES = {name: (*probe, 0) for name, probe in EXACT_PROBES.items()}
for name, (write, inputs, result) in FLOAT_PROBES.items():
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        # A few roundings of the dtype, or of TF32 in a product, relative to the result's size.
        is_matmul = name in ("matrix_multiply", "convolution", "deconvolution")
        error = 4 * max(torch.finfo(dtype).eps, 2**-10 * is_matmul)
        PROBES[f"{name}-{dtype}"] = (write, [x.to(dtype) for x in inputs], result.to(dtype), error)


def translated(write, inputs, gpu):
    loaded = library.load(gpu)
    net, bindings, values = Network(loaded, Settings()), [], []
    for index, x in enumerate(inputs):
        bindings.append(InputBinding(f"x{index}", index, x.dtype, [x.shape] * 3, is_size=False))
        values.append(
            Value(net, net.definition.add_input(f"x{index}", loaded.dtypes[x.dtype], x.shape))
        )
    result = write(net, *values)
    result = result if net.written else net.layer("identity", result)
    result.tensor.name = "result"
    net.definition.mark_output(result.tensor)
    outputs = [
        OutputBinding("result", result.dtype, result.dtype, None, 0 if net.written else None)
    ]
    return Translation(net, Bindings(bindings, outputs, is_dynamic=False))


def assert_near(actual, expected, error):
    scale = expected.double().square().mean().sqrt().item() if error else 0
    torch.testing.assert_close(actual, expected, rtol=error, atol=error * scale, equal_nan=True)


@pytest.mark.parametrize("name", PROBES)
def test_simulator_follows_tensorrts_rules(name):
    write, inputs, expected, error = PROBES[name]
    assert_near(Simulator(translated(write, inputs, gpu=False))(inputs)[0], expected, error)


@needs_gpu
@pytest.mark.parametrize("name", PROBES)
def test_engine_agrees_with_simulator(name):
    write, inputs, _, error = PROBES[name]
    translation = translated(write, inputs, gpu=True)
    plan, device = builder.build(translation), torch.device("cuda", 0)
    engine = Engine(translation.net.library, translation.bindings, plan, device, RuntimeCache())
    [actual] = engine([x.contiguous().cuda() for x in inputs])
    assert_near(actual.cpu(), Simulator(translation)(inputs)[0], error)


def test_every_simulated_kind_has_a_probe():
    simulators = [
        Simulator(translated(write, inputs, False)) for write, inputs, *_ in PROBES.values()
    ]
    assert set().union(*(each.layer_kinds for each in simulators)) == set(layers.LAYERS)
