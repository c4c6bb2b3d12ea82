"""Builds a valid call of each ATen overload from one tensor of shape `SHAPE`."""

import functools

import torch

SHAPE = (2, 4, 6, 6)


def core_overloads():
    """The Core ATen overloads by name, such as `add.Tensor`."""
    found = {}
    for schema in torch._C._jit_get_all_schemas():
        space, _, name = schema.name.partition("::")
        overload = schema.overload_name or "default"
        op = (
            getattr(getattr(torch.ops.aten, name, None), overload, None)
            if space == "aten"
            else None
        )
        if op is not None and torch.Tag.core in op.tags:
            found[f"{name}.{overload}"] = op
    return dict(sorted(found.items()))


def why_not_inference(name):
    """Why an inference compiler need not support this overload, or None if it must."""
    packet = name.partition(".")[0]
    if "backward" in packet:
        return "backward op"
    if packet in ("rand", "randn", "randperm"):
        return "random"
    if packet in ("nonzero", "_local_scalar_dense"):
        return "depends on tensor data for a shape or a Python number"
    return "complex" if packet.startswith("_fft") else None


def index(x, *values):
    return torch.tensor(values, device=x.device)


def picks(x):
    """Indices for gather and scatter along dimension 1, with no duplicates along it."""
    return index(x, 3, 0).view(1, 2, 1, 1).expand(2, 2, 6, 6)


def channels(x):
    return x[0, :, 0, 0].abs()


def on(x):
    return {"dtype": x.dtype, "device": x.device}


def size_times(op, x, *args):
    return x * op(x, *args)


def recurrent(gates, op, x):
    """One layer, over more steps than a backend would unroll."""
    state, weight = x[:1, 0] / 8, x[0, 0].repeat(gates, 1) / 32
    initial = [state, state] if gates == 4 else state
    return op(x[0].repeat(130, 1, 1), initial, [weight, -weight], False, 1, 0, False, False, False)


# Keyed by overload or op name. Any other op is called from its schema: `x` for each tensor, and a
# value from `USUAL` or `_usual` for each other argument that has no default.
CALLS = {
    "_adaptive_avg_pool2d": lambda op, x: op(x, [4, 5]),
    "_adaptive_avg_pool3d": lambda op, x: op(x, [3, 4, 2]),
    "adaptive_avg_pool1d": lambda op, x: op(x[0], [4]),
    "_cdist_forward": lambda op, x: op(x, x.flip(2) * 2, 3.0, None),
    "_pdist_forward": lambda op, x: op(x[0, 0]),
    "_embedding_bag": lambda op, x: op(x[0, 0], index(x, 1, 5, 5, 0), index(x, 0, 3, 3))[0],
    "_native_batch_norm_legit.default": lambda op, x: op(
        x, None, None, channels(x), channels(x), False, 0.1, 1e-5
    )[0],
    "_native_batch_norm_legit.no_stats": lambda op, x: op(x, channels(x), None, True, 0.1, 1e-5)[0],
    "_native_batch_norm_legit_no_training": lambda op, x: op(x, *[channels(x)] * 4, 0.1, 1e-5)[0],
    "native_group_norm": lambda op, x: op(x, channels(x), channels(x), 2, 4, 36, 2, 1e-5)[0],
    "native_layer_norm": lambda op, x: op(x.flatten(2), [36], x[0, 0].flatten(), None, 1e-5)[0],
    "native_dropout": lambda op, x: op(x, 0.5, False),
    "_to_copy": lambda op, x: op(x, dtype=torch.bool),
    "addmm": lambda op, x: op(x[0, 0, 0], x[0, 1], x[0, 2]),
    "mm": lambda op, x: op(x[0, 0], x[1, 1]),
    "bmm": lambda op, x: op(x[0], x[1]),
    "lstm": functools.partial(recurrent, 4),
    "gru": functools.partial(recurrent, 3),
    "rnn_tanh": functools.partial(recurrent, 1),
    "rnn_relu": functools.partial(recurrent, 1),
    "linear": lambda op, x: op(x, x[0, 0]),
    "arange": lambda op, x: op(1, 19, 3, **on(x)) * x,
    "as_strided": lambda op, x: op(x, [3, 5], [7, 2], 1).clone(),
    "atan2.out": lambda op, x: op(x, x.flip(0), out=x.clone()),
    "avg_pool1d": lambda op, x: op(x[0], [2]),
    "cat": lambda op, x: op([x, x[:, :1]], 1),
    "clamp.default": lambda op, x: op(x, 2, 3),
    "clamp.Tensor": lambda op, x: op(x, x[0], x[1]),
    "col2im": lambda op, x: op(x.flatten(2), [7, 7], [2, 2], [1, 1], [0, 0], [1, 1]),
    "constant_pad_nd": lambda op, x: op(x, [1, -2], 1),
    "convolution": lambda op, x: op(x, x[..., :2, :2], None, [2], [1], [1], False, [0], 1),
    "div.Scalar_mode": lambda op, x: op(x, 2, rounding_mode="floor"),
    "div.Tensor_mode": lambda op, x: op(x, x.flip(0), rounding_mode="floor"),
    "embedding": lambda op, x: op(x[0, 0], picks(x)),
    "empty": lambda op, x: op([6], **on(x)).fill_(2) * x,
    "empty_permuted": lambda op, x: op([6, 6], [1, 0], **on(x)).fill_(2) * x,
    "empty_strided": lambda op, x: op([6, 6], [1, 6], **on(x)).fill_(2) * x,
    "expand": lambda op, x: op(x[:1], [3, -1, -1, -1]),
    "full": lambda op, x: op([6], 2, **on(x)) * x,
    "scalar_tensor": lambda op, x: op(2, **on(x)) * x,
    "gather": lambda op, x: op(x, 1, picks(x)),
    "grid_sampler_2d": lambda op, x: op(x, x[..., :2] / 2 - 1.5, 0, 0, False),
    "index": lambda op, x: op(x, [None, index(x, 3, -2)]),
    "_unsafe_index": lambda op, x: op(x, [None, index(x, 3, 2)]),
    "index_put": lambda op, x: op(x, [None, index(x, 3, -2)], x[:, :2]),
    "_unsafe_index_put": lambda op, x: op(x, [None, index(x, 3, 2)], x[:, :2]),
    "index_select": lambda op, x: op(x, 1, index(x, 3, 0, 3)),
    "masked_scatter": lambda op, x: op(x, x[0] > x[1], x.flip(1)),
    "permute": lambda op, x: op(x, [2, 0, 3, 1]),
    "repeat": lambda op, x: op(x, [2, 1, 2, 1]),
    "resize_": lambda op, x: op(x, [5, 7]) * 2,
    "scatter.value": lambda op, x: op(x, 1, picks(x), 1),
    "scatter.value_reduce": lambda op, x: op(x, 1, picks(x), 1, reduce="add"),
    "scatter.reduce": lambda op, x: op(x, 1, picks(x), x, reduce="multiply"),
    "scatter": lambda op, x: op(x, 1, picks(x), x),
    "scatter_add": lambda op, x: op(x, 1, picks(x), x),
    "scatter_reduce": lambda op, x: op(x, 1, picks(x), x, "amax"),
    "select_scatter": lambda op, x: op(x, x[:, 0], 1, -1),
    "slice": lambda op, x: op(x, 2, 1, 9, 2),
    "slice_scatter": lambda op, x: op(x, x[:, :2], 1, 1, 4, 2),
    "sort.default": lambda op, x: op(x)[0],
    "sort.stable": lambda op, x: op(x, stable=True),
    "topk": lambda op, x: op(x, 2)[0],
    "split_with_sizes": lambda op, x: op(x, [1, 3], 1)[1],
    "split": lambda op, x: op(x, 3, 1)[1],
    "reflection_pad1d": lambda op, x: op(x[0], [2, 1]),
    "max_pool2d_with_indices": lambda op, x: op(x, [2])[0],
    "max_pool3d_with_indices": lambda op, x: op(x, [2])[0],
    "sym_is_contiguous": size_times,
    "sym_numel": size_times,
    "sym_storage_offset": size_times,
    "sym_size": lambda op, x: size_times(op, x, 1),
    "sym_stride": lambda op, x: size_times(op, x, 1),
    "unflatten": lambda op, x: op(x, 1, [2, 2]),
    "upsample_bilinear2d": lambda op, x: op(x, [9, 4], False, None),
    "upsample_nearest2d": lambda op, x: op(x, None, [2.0, 2.0]),
    "upsample_nearest3d": lambda op, x: op(x[None], None, [2.0, 1.0, 2.0]),
    "where": lambda op, x: op(x[0] > x[1], x, x.flip(2)),
}
USUAL = {
    "size": [8, -1],
    "shape": [8, -1],
    "dims": [1],
    "dim0": 0,
    "dim1": 2,
    "half_to_float": False,
}


def _usual(op, parameter):
    kind, count = str(parameter.type), parameter.N
    if parameter.name in USUAL:
        return USUAL[parameter.name]
    if "List" in kind:
        return [1] if parameter.name == "dim" else [2] * count
    return 1 if kind == "int" else 2


def call_of(op):
    """A function that calls `op` on a copy of `x`, so that even a view op gives a backend work."""
    name = op.__name__
    call = CALLS.get(name) or CALLS.get(name.partition(".")[0])
    if call is None:
        needed = [p for p in op._schema.arguments if not (p.has_default_value() or p.kwarg_only)]
        given = [None if str(p.type) == "Tensor" else _usual(op, p) for p in needed]
        call = functools.partial(_by_schema, given)
    return lambda x: call(op, x.clone())


def _by_schema(given, op, x):
    return op(
        *[value if value is not None else x.roll(i, 3) if i else x for i, value in enumerate(given)]
    )
