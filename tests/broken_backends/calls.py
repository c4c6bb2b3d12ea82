"""Backends that run every op right, and mishandle a graph's inputs, outputs or state."""

import itertools

import torch
from torch.utils import _pytree as pytree

from .making import broken


def each_tensor(function, values):
    return pytree.tree_map_only(torch.Tensor, function, values)


@broken("64-bit/float64/pointwise")
def float64_demoted(gm, example_inputs):
    def demote(x):
        return x.float().double() if x.dtype == torch.float64 else x

    return lambda *args: each_tensor(demote, gm(*args))


@broken("semantics/zero-dim")
def scalars_become_vectors(gm, example_inputs):
    return lambda *args: each_tensor(torch.atleast_1d, gm(*args))


@broken("dynamic/size-as-factor/float32")
def baked_in_shape(gm, example_inputs):
    sizes = {i: x.node.hint for i, x in enumerate(example_inputs) if isinstance(x, torch.SymInt)}
    return lambda *args: gm(*(sizes.get(i, x) for i, x in enumerate(args)))


@broken("dynamic/pointwise/float32")
def one_compilation_for_each_shape(gm, example_inputs):
    for x in example_inputs:
        if isinstance(x, torch.SymInt):
            int(x)
    return gm.forward


@broken("operators/add/float32")
def reused_output_buffer(gm, example_inputs):
    buffers = {}

    def run(*args):
        keyed = [((i, y.shape), y) for i, y in enumerate(gm(*args))]
        return [buffers.setdefault(key, y).copy_(y) for key, y in keyed]

    return run


@broken("calls/earlier_outputs_survive")
def ring_of_output_buffers(gm, example_inputs):
    ring = itertools.cycle([reused_output_buffer(gm, example_inputs) for _ in range(8)])
    return lambda *args: next(ring)(*args)


@broken("semantics/mutation/input")
def lost_mutation(gm, example_inputs):
    return lambda *args: gm(*each_tensor(torch.clone, args))


@broken("semantics/strides/transposed")
def ignored_strides(gm, example_inputs):
    def as_if_contiguous(x):
        return x if 0 in x.stride() else x.as_strided(x.shape, x.new_empty(x.shape).stride())

    return lambda *args: gm(*each_tensor(as_if_contiguous, args))


@broken("semantics/strides/offset")
def ignored_storage_offset(gm, example_inputs):
    return lambda *args: gm(*each_tensor(lambda x: x.as_strided(x.shape, x.stride(), 0), args))


@broken("sequences/input-layouts/float32")
def channels_last_offset_forgotten(gm, example_inputs):
    def forget(x):
        is_last = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
        return x.as_strided(x.shape, x.stride(), 0) if is_last and not x.is_contiguous() else x

    return lambda *args: gm(*each_tensor(forget, args))


@broken("sequences/changing-floats/float32")
def float_argument_frozen(gm, example_inputs):
    def is_float(x):
        return torch.is_tensor(x) and x.dtype == torch.float64 and not x.dim()

    first = {}

    def run(*args):
        return gm(*(first.setdefault(i, x) if is_float(x) else x for i, x in enumerate(args)))

    return run


@broken("graph-breaks/view-after-break")
def outputs_made_contiguous(gm, example_inputs):
    return lambda *args: each_tensor(torch.Tensor.contiguous, gm(*args))


@broken("semantics/aliasing/returns-a-view")
def views_copied(gm, example_inputs):
    return lambda *args: each_tensor(torch.clone, gm(*args))


@broken("calls/overlapping_arguments")
def arguments_assumed_apart(gm, example_inputs):
    def run(*args):
        copies = each_tensor(torch.clone, args)
        outputs = gm(*copies)
        for given, copy in zip(args, copies, strict=True):
            if torch.is_tensor(copy) and copy._version:
                given.copy_(copy)
        return outputs

    return run


@broken("calls/one_tensor_with_new_values")
def results_cached_by_address(gm, example_inputs):
    cache = {}

    def run(*args):
        key = tuple(each_tensor(torch.Tensor.data_ptr, args))
        return each_tensor(torch.clone, cache.setdefault(key, (gm(*args), args))[0])

    return run


@broken("weights/changed_by_0_load_state_dict")
def weights_frozen(gm, example_inputs):
    frozen = {i: x.clone() for i, x in enumerate(example_inputs) if type(x) is torch.nn.Parameter}
    return lambda *args: gm(*(frozen.get(i, x) for i, x in enumerate(args)))


@broken("calls/each_call_draws_anew")
def random_seed_frozen(gm, example_inputs):
    def run(*args):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return gm(*args)

    return run


@broken("calls/many_calls")
def wrong_once_warm(gm, example_inputs):
    calls = itertools.count()
    return lambda *args: gm(*args) if next(calls) < 100 else [y.half().to(y) for y in gm(*args)]
