"""Backends that get one op wrong."""

import torch
import torch.nn.functional as F

from .making import replacing


def without(kwargs, name):
    return {key: value for key, value in kwargs.items() if key != name}


def chunked_sum(terms):
    """Over the last dimension, with the running total kept in the terms' own dtype."""
    total = torch.zeros_like(terms[..., 0])
    for chunk in terms.split(8, -1):
        total = total + chunk.sum(-1)
    return total


# Arguments that are ignored.


@replacing("add", "operators/add-alpha/float32")
def ignored_alpha(op, *args, **kwargs):
    return op(*args, **without(kwargs, "alpha"))


@replacing("sub", "arguments/sub")
def ignored_alpha_in_sub(op, *args, **kwargs):
    return op(*args, **without(kwargs, "alpha"))


@replacing("addmm", "operators/addmm-scaled/float32")
def ignored_beta(op, *args, **kwargs):
    return op(*args, **without(kwargs, "beta"))


@replacing("scaled_dot_product_attention", "layers/attention-scaled/float32")
def ignored_attention_scale(op, *args, **kwargs):
    return op(*args, **without(kwargs, "scale"))


@replacing("layer_norm", "arguments/layer_norm")
def fixed_epsilon(op, x, shape, weight=None, bias=None, *_, **__):
    return F.layer_norm(x, shape, weight, bias, 1e-5)


@replacing("avg_pool2d", "layers/avg_pool-without-padding/float32")
def padding_always_counted(op, *args, **kwargs):
    return op(*args[:5], **without(kwargs, "count_include_pad"))


@replacing("interpolate", "arguments/interpolate-bilinear")
def ignored_align_corners(op, *args, **kwargs):
    return op(*args, **without(kwargs, "align_corners"))


@replacing("index_put", "arguments/index_put")
def ignored_accumulate(op, *args, **kwargs):
    return op(*args, **without(kwargs, "accumulate"))


# The wrong formula.


@replacing("floordiv floor_divide", "arguments/floor_divide/int32")
def truncating_floor_division(op, x, y):
    return torch.div(x, y, rounding_mode="trunc")


@replacing("floordiv floor_divide", "special-values/whole/floor-divide")
def floor_of_a_rounded_quotient(op, x, y):
    return (x / y).floor() if x.is_floating_point() else op(x, y)


@replacing("mod remainder", "arguments/remainder/int32")
def remainder_as_fmod(op, x, y):
    return torch.fmod(torch.as_tensor(x), y)


@replacing("var std", "arguments/var")
def biased_variance(op, *args, **kwargs):
    return op(*args, **without(without(kwargs, "unbiased"), "correction"), correction=0)


@replacing("var", "special-values/huge/variance-about-a-large-mean")
def one_pass_variance(op, x, *args, **kwargs):
    if args or kwargs:
        return op(x, *args, **kwargs)
    return (x.square().mean() - x.mean().square()) * x.numel() / (x.numel() - 1)


@replacing("gelu", "operators/gelu/float32")
def gelu_by_tanh(op, x, **_):
    return op(x, approximate="tanh")


@replacing("round", "special-values/whole/halves-round-to-even")
def halves_round_away(op, x, **kwargs):
    return op(x, **kwargs) if kwargs else (x.abs() + 0.5).floor() * x.sign()


@replacing("softmax", "special-values/huge/softmax")
def softmax_without_the_maximum(op, x, dim, **_):
    return x.exp() / x.exp().sum(dim, True)


@replacing("log1p", "special-values/tiny/log1p/0.0001")
def log1p_as_log(op, x):
    return (1 + x).log()


@replacing("rms_norm", "arguments/rms_norm")
def epsilon_outside_the_root(op, x, shape, weight=None, eps=None):
    scaled = x / (x.square().mean(-1, True).sqrt() + (eps or 1e-7))
    return scaled if weight is None else scaled * weight


@replacing("scaled_dot_product_attention", "layers/attention-causal/float32")
def causal_mask_from_the_end(op, q, k, v, *args, is_causal=False, **kwargs):
    if not is_causal:
        return op(q, k, v, *args, **kwargs)
    mask = q.new_ones(q.size(-2), k.size(-2), dtype=torch.bool).tril(k.size(-2) - q.size(-2))
    return op(q, k, v, mask)


@replacing("argmax", "arguments/argmax-ties")
def argmax_takes_the_last_tie(op, x, dim=None, *args):
    return op(x) if dim is None else x.size(dim) - 1 - op(x.flip(dim), dim, *args)


@replacing("max_pool2d max_pool2d_with_indices", "arguments/max_pool2d")
def pooling_pads_with_zeros(op, x, *args, padding=0, **kwargs):
    return op(F.pad(x, [padding] * 4) if isinstance(padding, int) else x, *args, **kwargs)


@replacing("clamp", "arguments/clamp")
def clamp_applies_its_minimum_last(op, x, min=None, max=None):
    return op(x, min, max) if min is None or max is None else op(op(x, max=max), min=min)


# Special values.


@replacing("relu", "operators/nan-and-inf/relu/float32")
def relu_drops_nan(op, x, **_):
    return torch.where(x > 0, x, 0)


@replacing("where", "special-values/where-hides-them")
def where_by_multiplying(op, condition, x, y):
    return condition * x + ~condition * y


@replacing("masked_fill", "special-values/fill-with-infinity")
def finite_stand_in_for_infinity(op, x, mask, value):
    return op(x, mask, max(value, -1e9))


@replacing("sub", "special-values/with-itself")
def difference_with_itself_is_zero(op, x, y, **kwargs):
    return torch.zeros_like(x) if x is y else op(x, y, **kwargs)


@replacing("bfloat16", "dtypes/casts-round-to-even")
def bfloat16_by_truncation(op, x):
    return op((x.view(torch.int32) & -(2**16)).view(torch.float32))


@replacing("maximum", "operators/nan-and-inf/maximum/float32")
def maximum_drops_nan(op, x, y):
    return torch.fmax(x, y)


@replacing("mul", "operators/nan-and-inf/times-zero/float32")
def times_zero_is_zero(op, x, y):
    return torch.zeros_like(x) if isinstance(y, int) and y == 0 else op(x, y)


@replacing("neg", "special-values/signed-zero")
def negation_as_subtraction(op, x):
    return 0 - x


@replacing("mul", "special-values/subnormal/multiply")
def subnormals_flushed(op, x, y):
    return op(x * (x.abs() >= torch.finfo(x.dtype).tiny) if x.is_floating_point() else x, y)


# Lost precision.


@replacing("mm matmul", "sizes/accumulate/products/float16")
def half_accumulation(op, x, y):
    is_plain = x.dim() == y.dim() == 2 and x.dtype == torch.float16
    return chunked_sum(x[:, None] * y.T) if is_plain else op(x, y)


@replacing("sum", "sizes/accumulate/sums/bfloat16")
def short_sums(op, x, dim=None, *args, **kwargs):
    if isinstance(dim, int) and x.dtype == torch.bfloat16 and not (args or kwargs):
        return chunked_sum(x.movedim(dim, -1))
    return op(x, dim, *args, **kwargs)


@replacing("matmul mm", "operators/matmul/float32")
def undeclared_tf32(op, *operands):
    def cut(x):
        return (x.view(torch.int32) & -(1 << 13)).view(x.dtype) if x.dtype == torch.float32 else x

    return op(*map(cut, operands))


@replacing("exp", "operators/exp/float32")
def approximate_exp(op, x):
    return op(x) * (1 + 1e-5 * x.sin())


@replacing("mul", "dtypes/scalar-beyond-float16")
def scalar_rounded_to_the_tensors_dtype(op, x, y):
    return op(x, x.new_tensor(y) if isinstance(y, float) and x.is_floating_point() else y)


@replacing("add", "64-bit/int64/add")
def int64_through_float(op, x, *args, **kwargs):
    result = op(x, *args, **kwargs)
    return result.double().long() if result.dtype == torch.int64 else result


@replacing("add mul", "special-values/huge/int32")
def int32_through_float(op, x, *args, **kwargs):
    result = op(x, *args, **kwargs)
    return result.float().int() if result.dtype == torch.int32 else result


@replacing("sum", "sizes/int32-sum")
def integers_summed_in_32_bits(op, x, *args, **kwargs):
    total = op(x, *args, **kwargs)
    return total.int().long() if x.dtype == torch.int32 and not kwargs else total


# Dtypes and shapes.


@replacing("sum", "dtypes/reductions/int32")
def sum_keeps_int32(op, x, *args, **kwargs):
    return op(x, *args, **{"dtype": x.dtype if x.dtype == torch.int32 else None, **kwargs})


@replacing("mul", "dtypes/zero-dim-operands/float16")
def zero_dim_operand_promotes(op, x, y):
    return op(x.to(torch.promote_types(x.dtype, y.dtype)) if torch.is_tensor(y) else x, y)


@replacing("tanh", "sizes/pointwise")
def tail_of_a_long_tensor_skipped(op, x):
    result = op(x)
    if result.numel() > 2**16 and result.is_contiguous():
        result.view(-1)[result.numel() // 8 * 8 :] = 0
    return result


@replacing("embedding", "sizes/embedding")
def indices_in_16_bits(op, indices, *args, **kwargs):
    return op(indices % 2**16, *args, **kwargs)


# Memory.


@replacing("relu", "operators/relu/float32")
def input_used_as_scratch(op, x, **_):
    return x.relu_().clone()


@replacing("clone", "semantics/aliasing/neutral-ops-copy")
def clone_dropped(op, x, **_):
    return x


@replacing("copy", "sequences/overlapping-copies/float32")
def clone_before_a_copy_dropped(op, target, source):
    """It then copies row by row, from memory that it is writing to."""
    if target.dim() == 2 and target.storage_offset() == target.stride(0):
        before = target.as_strided(target.shape, target.stride(), 0)
        source = before[0].expand_as(target).clone() if torch.equal(before, source) else source
    return op(target, source)
