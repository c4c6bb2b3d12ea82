"""Backends that make one illegal rewrite of the ATen graph, or get one gradient wrong."""

import operator

import torch
from functorch.compile import make_boxed_func

from refcompiler import torch_compat

from .making import broken

aten = torch.ops.aten
VIEWS = aten._unsafe_view.default, aten.view.default


def rewriting(target, case_id, eager_op=None, backward=False):
    """Decorates `fault(node)`, which edits one call of `target` in the graph."""

    def decorate(fault):
        def compiler(is_faulty):
            def compile_graph(gm, _):
                for node in gm.graph.find_nodes(op="call_function", target=target) * is_faulty:
                    fault(node)
                gm.recompile()
                return make_boxed_func(gm)

            return compile_graph

        def backend(gm, example_inputs):
            compilers = {"fw_compiler": compiler(not backward), "bw_compiler": compiler(backward)}
            return torch_compat.aot_autograd(**compilers)(gm, example_inputs)

        backend.__name__, backend.training = fault.__name__, backward
        backend.ops = {eager_op or target.overloadpacket.__name__}
        return broken(case_id)(backend)

    return decorate


def value(node):
    return node.meta["val"]


def is_call(node, *targets):
    return getattr(node, "target", None) in targets


@rewriting(aten._softmax.default, "rewrites/attention-scale/float32")
def attention_scale_assumed(node):
    scaled = node.args[0]
    if is_call(scaled, aten.div.Tensor) and is_call(scaled.args[0], *VIEWS):
        matmul = scaled.args[0].args[0]
        if is_call(matmul, aten.bmm.default) and isinstance(scaled.args[1], float):
            scaled.update_arg(1, value(matmul.args[0]).shape[-1] ** 0.5)


@rewriting(aten.cat.default, "rewrites/split-cat/float32")
def cat_undoes_a_split_in_any_order(node):
    parts = node.args[0]
    if all(is_call(x, operator.getitem) and x.args[0] is parts[0].args[0] for x in parts):
        node.update_arg(0, sorted(parts, key=lambda part: part.args[1]))


@rewriting(aten._to_copy.default, "rewrites/float-cast-chains/float32")
def cast_and_cast_back_cancelled(node):
    first = node.args[0]
    if is_call(first, aten._to_copy.default) and value(first).is_floating_point():
        node.update_arg(0, first.args[0])


@rewriting(aten.mean.dim, "rewrites/widened-arithmetic/float32")
def mean_widens_only_its_result(node):
    if dtype := node.kwargs.get("dtype"):
        node.target, node.kwargs = lambda *args: aten.mean.dim(*args).to(dtype), {}


@rewriting(
    aten._native_batch_norm_legit.no_stats, "operands/group-norm/values", "native_batch_norm"
)
def batch_statistics_in_one_pass(node):
    def norm(x, weight, bias, training, momentum, eps):
        dims = [0, *range(2, x.dim())]
        variance = (x.square().mean(dims) - x.mean(dims).square()).abs()
        return aten.native_batch_norm(x, weight, bias, x.mean(dims), variance, False, 0, eps)

    node.target = norm


@rewriting(aten.nll_loss_forward.default, "operands/losses/values")
def mean_loss_counts_ignored_targets(node):
    def loss(x, target, weight, reduction, ignored):
        total, count = aten.nll_loss_forward(x, target, weight, 2, ignored)
        return total / target.numel(), count

    if node.args[2:4] == (None, 1):
        node.target = loss


@rewriting(aten.threshold_backward.default, "training/activations/operands", backward=True)
def relu_has_a_slope_at_zero(node):
    node.target = lambda gradient, x, threshold: gradient * (x >= threshold)


@rewriting(aten.embedding_dense_backward.default, "training/gather/operands", backward=True)
def padding_row_gets_a_gradient(node):
    node.update_arg(3, -1)


@broken("training/linear/operands")
def backward_cannot_be_compiled(gm, example_inputs):
    def refuse(*_):
        raise NotImplementedError("no backward pass")

    backend = torch_compat.aot_autograd(
        fw_compiler=lambda x, _: make_boxed_func(x), bw_compiler=refuse
    )
    return backend(gm, example_inputs)
