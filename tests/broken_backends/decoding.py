"""Backends that take a shortcut with a cache of keys and values, where it does not hold."""

import torch

from .making import broken, replacing


@broken("decoding/texts/float32/two_caches")
def cache_address_stale(gm, example_inputs):
    bound = {}

    def run(*args):
        before = {i: x._version for i, x in enumerate(args) if torch.is_tensor(x)}
        outputs = gm(*(bound.get(i, x) for i, x in enumerate(args)))
        bound.update({i: args[i] for i, version in before.items() if args[i]._version > version})
        return outputs

    return run


@replacing("index_copy", "decoding/write/ring/buffers/float32")
def write_taken_as_consecutive(op, x, dim, index, source):
    first = index[0].clamp(max=x.shape[dim] - len(index))
    return op(x, dim, first + torch.arange(len(index), device=x.device), source)


@replacing("expand", "decoding/heads/expanded/buffers/float32")
def heads_tiled(op, x, *sizes):
    return op(x, *sizes).transpose(1, 2) if x.dim() == 5 and x.shape[2] == 1 else op(x, *sizes)


@replacing("expand", "decoding/heads/tiled/inputs/float16")
def tiled_heads_taken_as_grouped(op, x, *sizes):
    return op(x, *sizes).transpose(1, 2) if x.dim() == 5 and x.shape[1] == 1 else op(x, *sizes)


@replacing("scaled_dot_product_attention", "decoding/heads/mask-per-head/buffers/float16")
def one_mask_for_all_heads(op, q, k, v, mask=None, *args, **kwargs):
    mask = kwargs.pop("attn_mask", mask)
    return op(q, k, v, mask[:, :1] if getattr(mask, "ndim", 0) == 4 else mask, *args, **kwargs)
