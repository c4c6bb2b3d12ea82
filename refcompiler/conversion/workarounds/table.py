"""The known faults of TensorRT libraries, and the workaround for each.

TensorRT-RTX builds all these networks without complaint, and most then give wrong results. They
were found with version 1.6. A version stays listed until it is shown to be free of the fault.

A fusion barrier, which several workarounds use, is a gather of every element. It changes no
value, but TensorRT does not fuse the layers on either side of it.
"""

import dataclasses
from collections.abc import Callable, Mapping

from packaging.specifiers import SpecifierSet

from refcompiler.conversion.workarounds.producers import PRODUCTS, Producer

MAX_STRIDE = 8  # of a convolution
SHORT_MATMUL = 4  # the most terms for which TensorRT writes a matmul out in elementwise ops
MATMUL_ALIGNMENT = 4  # in terms. Only odd and dynamic counts have been seen to be padded.
SHORT_REDUCTION = 7  # the most elements for which a reduction counts as short

_LONG_ROW = 256  # a statistic of rows this long or longer may be broadcast implicitly
_LONGEST_BLOCK = 8  # in convolutions, of a residual block that is recognised as one
_EVERY_RTX = {"tensorrt_rtx": ">=1.0"}
_CONVOLUTIONS = ("CONVOLUTION", "DECONVOLUTION")
_FLOATS = ("FLOAT", "HALF", "BF16")
_REARRANGING = ("CONCATENATION", "GATHER", "SHUFFLE", "SLICE")
_ELEMENTWISE = ("ACTIVATION", "ELEMENTWISE", "SELECT", "UNARY")
_FUSIBLE = ("CAST", *_ELEMENTWISE, *_REARRANGING)


@dataclasses.dataclass(frozen=True)
class Workaround:
    fault: str
    remedy: str
    # Whether a value is at risk, from the layers that produce it.
    applies_to: Callable[[Producer], bool] = lambda producer: True
    # The versions that have the fault, by the name of the library's package.
    versions: Mapping[str, str] = dataclasses.field(default_factory=lambda: _EVERY_RTX)


def _merged_with(producer: Producer, kind: str) -> list[Producer]:
    """The layers of a kind that directly precede a value, looking through shuffles and casts."""
    return [each for each in producer.chain(through=("SHUFFLE", "CAST")) if each.kind == kind]


def _cast_types(cast: Producer) -> tuple[str, str]:
    return cast.layer.get_input(0).dtype.name, cast.layer.get_output(0).dtype.name


def _is_activated_matmul(producer: Producer) -> bool:
    return any(
        each.layer.type.name not in ("SIGMOID", "TANH") and each.follows(["MATRIX_MULTIPLY"])
        for each in _merged_with(producer, "ACTIVATION")
    )


def _is_rounded_matmul(producer: Producer) -> bool:
    casts = _merged_with(producer, "CAST")
    types = [_cast_types(x) for x in casts if x.follows(PRODUCTS)]
    return any(old in _FLOATS and new not in ("FLOAT", "BOOL") for old, new in types)


def _is_cast_taken_for_exact(producer: Producer) -> bool:
    casts = list(map(_cast_types, _merged_with(producer, "CAST")))
    # By way of float32 too, which TensorRT first leaves out.
    has_both_halves = {"HALF", "BF16"} <= {dtype for cast in casts for dtype in cast}
    return has_both_halves or any(
        old in ("INT32", "INT64") and new in _FLOATS for old, new in casts
    )


def _is_float32_product(producer: Producer) -> bool:
    is_product = producer.kind == "ELEMENTWISE" and producer.layer.op.name in ("PROD", "DIV")
    return is_product and producer.layer.get_output(0).dtype.name == "FLOAT"


def _is_elementwise(producer: Producer) -> bool:
    *moves, source = producer.chain(through=("SHUFFLE", "CAST"))
    return source.kind in _ELEMENTWISE and not any(move.transposes for move in moves)


def _is_cut_from_dynamic_slice(producer: Producer) -> bool:
    """Whether a dynamic slice leads to a value through layers that fuse into one kernel."""
    pending, seen = [producer], set()
    while pending:
        each = pending.pop()
        if each.kind == "SLICE" and -1 in each.layer.get_output(0).shape:
            return True
        if each.kind in _FUSIBLE and each not in seen:
            seen.add(each)
            pending += each.inputs
    return False


def _convolutions_between(earlier: Producer, later: Producer) -> int | None:
    """The fewest on a path between two layers, `later` included; None if there is no short path."""
    layers, seen = [later], set()
    for count in range(_LONGEST_BLOCK):
        behind: list[Producer] = []
        while layers:
            if (layer := layers.pop()) is earlier:
                return count
            if layer not in seen:
                seen.add(layer)
                (behind if layer.kind in _CONVOLUTIONS else layers).extend(layer.inputs)
        layers = behind
    return None


def is_row_statistic(producer: Producer) -> bool:
    """Whether a value is a reduction of long rows, after only arithmetic with constants."""
    while producer.kind in ("CAST", "ELEMENTWISE", "UNARY"):
        computed = [each for each in producer.inputs if each.kind != "CONSTANT"]
        if len(computed) != 1:
            return False
        [producer] = computed
    if producer.kind != "REDUCE" or not producer.layer.keep_dims:
        return False
    shape = producer.layer.get_input(0).shape
    return producer.layer.axes == 1 << (len(shape) - 1) and shape[-1] >= _LONG_ROW


def is_added_too_soon(result: Producer, addend: Producer) -> bool:
    """Whether a convolution's kernel would add what the convolution just before it writes."""
    *_, source = addend.chain(through=("ACTIVATION", "ELEMENTWISE", "SHUFFLE"))
    if result.origin.kind not in _CONVOLUTIONS or source.kind not in _CONVOLUTIONS:
        return False
    is_first = _convolutions_between(result, addend) is not None  # so its kernel cannot add
    # In a plain residual block, another convolution runs between the two.
    return not is_first and (_convolutions_between(addend, result) or 0) < 2


WORKAROUNDS = {
    "implicit-broadcast": Workaround(
        "Ahead of a reduction, an implicitly broadcast `x[..., :1]` is read as `x`. "
        "`mask & False` fails to build.",
        "Broadcast explicitly. A statistic of long rows is safe, and is left out so that an RMS "
        "norm stays one kernel.",
    ),
    "short-reduction": Workaround(
        "A softmax or a norm over fewer than 8 elements becomes such a broadcast.",
        "Write it out in elementwise ops and reductions.",
    ),
    "short-matmul": Workaround(
        "A matmul of up to 4 terms becomes such a broadcast: `(points + points @ w).sum(0)`.",
        "Put a fusion barrier before each operand that is no constant.",
    ),
    "matmul-with-vector": Workaround(
        "A matmul with a vector becomes such a broadcast, which is wrong for `x @ x[0]`.",
        "Put a fusion barrier before the vector, unless an operand is constant or a softmax.",
        lambda left: left.kind not in ("CONSTANT", "SOFTMAX"),
    ),
    "vector-of-dynamic-tensor": Workaround(
        "A matmul with a vector of fixed shape fails to build if the vector is picked from the "
        "result of a dynamic broadcast: `linear(rms_norm(x)[:, -1])`.",
        "Multiply two copies of the vector, and keep one result.",
        _is_cut_from_dynamic_slice,
    ),
    "matmul-of-one-term": Workaround(
        "A matmul with an inner size of 1, fused with other reductions, reads a wrong operand.",
        "Multiply elementwise.",
    ),
    "matmul-with-itself": Workaround(
        "`x + x @ x` is fused into one kernel, which reads the wrong operand.",
        "Put a fusion barrier before the second operand.",
    ),
    "padded-matmul": Workaround(
        "A matmul pads its terms with zeros before the elementwise ops that make an operand, so "
        "`x.log() @ w` is NaN if it has 19 terms.",
        "Put a fusion barrier after those ops, unless the count of terms needs no padding.",
        _is_elementwise,
    ),
    "quotient-with-itself": Workaround(
        "`x / x` may become 1, even where `x` is 0 or NaN. The softmax of a scalar is one such.",
        "Put a fusion barrier before the divisor.",
    ),
    "constant-mask": Workaround(
        "`mask & False` and `mask | True` fail to build for a mask of 512 by 512.",
        "Take the minimum or the maximum in int32, if an operand comes from no input.",
        lambda producer: not producer.follows(["INPUT"]),
    ),
    "negated-zero": Workaround(
        "The negative of a constant float32 zero is folded to 0, and not to -0.",
        "Multiply by -1, if the value comes from no input.",
        lambda producer: not producer.follows(["INPUT"]),
    ),
    "sigmoid-tail": Workaround(
        "The sigmoid of a large negative number is 0 in bfloat16, and loses digits in float32.",
        "Write it out in float32.",
    ),
    "reversal-of-one-element": Workaround(
        "A slice that reverses one element is moved above the reduction that made it.",
        "Give that dimension a stride of 1.",
    ),
    "strided-slice": Workaround(
        "A slice with a step is moved above a reduction, and there goes out of bounds: "
        "`x.mean(1, True)[..., ::2]`.",
        "Gather instead, if the value comes from a reduction or a matmul.",
        lambda producer: producer.follows(["REDUCE", "MATRIX_MULTIPLY"]),
    ),
    "filling-slice": Workaround(
        "A slice that pads, between two convolutions, gives wrong values.",
        "Pad with a gather and a select.",
    ),
    "shared-gather": Workaround(
        "A gather fails to build if one of its readers transposes and reshapes it: "
        "`(y := x.roll(1, 2)), y.mT.flatten()`.",
        "Put a fusion barrier after the transpose, if the gather has another reader.",
        lambda producer: producer.transposes and producer.inputs[0].kind == "GATHER",
    ),
    "image-concatenation": Workaround(
        "A convolution writes wrongly into a concatenation along the height or the width.",
        "Put a fusion barrier before each part, if one comes from a convolution or a pooling.",
        lambda producer: producer.follows([*_CONVOLUTIONS, "POOLING"]),
    ),
    "batch-taken-for-bias": Workaround(
        "After a convolution, a constant with one value for each image is added as one for each "
        "channel, if their counts are equal.",
        "Broadcast the constant explicitly.",
        lambda producer: producer.follows(_CONVOLUTIONS),
    ),
    "merged-poolings": Workaround(
        "Two average poolings of one tensor are merged, though only one counts the padding.",
        "Put a fusion barrier before those that differ in this from the network's first.",
    ),
    "lost-bias": Workaround(
        "`relu(linear(x)) * y` loses the bias, and so do GELU and a division.",
        "Put a fusion barrier after the activation.",
        _is_activated_matmul,
    ),
    "lost-second-cast": Workaround(
        "Of two casts after a matmul or a convolution, the second is lost.",
        "Put a fusion barrier between them.",
        _is_rounded_matmul,
    ),
    "lost-first-cast": Workaround(
        "The first of two casts is dropped although it rounds: from an integer to a float, or "
        "between float16 and bfloat16.",
        "Put a fusion barrier between them.",
        _is_cast_taken_for_exact,
    ),
    "integers-after-matmul": Workaround(
        "In `(x @ w).int() + y`, the matmul's kernel adds the integers as float32, which rounds.",
        "Put a fusion barrier after the cast.",
        lambda producer: producer.follows(["MATRIX_MULTIPLY"]),
    ),
    "int4-in-float32": Workaround(
        "A float32 matmul with 4-bit weights has no kernel, so the engine fails to load.",
        "Store the weights as bytes, and look up the two values in each.",
    ),
    "int4-overflow": Workaround(
        "A matmul with 4-bit weights sums each group in float16 before it scales, which overflows.",
        "Scale down each row of the input that has a large value, and scale up its result.",
    ),
    "int4-split": Workaround(
        "A matmul with 4-bit weights is wrong if its result is split into query, key and value.",
        "Put a fusion barrier after the matmul.",
    ),
    "scaled-softmax": Workaround(
        "A softmax of a float32 product does not sum to 1 once the product nears 1e6.",
        "Put a fusion barrier after the product.",
        _is_float32_product,
    ),
    "scaled-dot-product": Workaround(
        "`row @ column * 2` is wrong for a batch of rows and columns.",
        "Put a fusion barrier after a matmul whose matrices come out 1 by 1.",
    ),
    "long-stride": Workaround(
        "A convolution with a stride above 8 reads the wrong pixels.",
        "Gather each window into channels, and use a stride of 1.",
    ),
    "deconvolution": Workaround(
        "A deconvolution fails in bfloat16, with a dilation, with a stride above its window, and "
        "in 3-D beside a cast.",
        "Write it as a plain convolution.",
    ),
    "added-too-soon": Workaround(
        "In float32, `conv(a) + conv(b)` is wrong on some calls: the second convolution's kernel, "
        "which also adds, races with the first.",
        "Put a fusion barrier after the convolutions, so that the sum is a kernel of its own.",
    ),
    "scaled-groups": Workaround(
        "A grouped convolution with no bias fails to build if it is multiplied by a number.",
        "Give it a bias of 0.",
    ),
    "specialised-groups": Workaround(
        "For some sizes of a dynamic engine, the kernel that is compiled for a grouped convolution "
        "gives wrong values or reads out of bounds.",
        "Run that engine on its general kernels, and compile none for a size.",
    ),
}


def needed_by(package: str, version: str) -> dict[str, Workaround]:
    """The workarounds for one version of a library, by name."""
    return {
        name: workaround
        for name, workaround in WORKAROUNDS.items()
        if package in workaround.versions
        and SpecifierSet(workaround.versions[package]).contains(version, prereleases=True)
    }
