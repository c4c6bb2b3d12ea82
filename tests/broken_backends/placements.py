"""Adapters that give a false account of where ops ran."""

import itertools

import torch

from refcompiler.testing.adapters import Adapter, Compiled, Placement

from .making import broken


class Partitioning(Adapter):
    """Runs eager, and tells the truth of a compiler that accelerates all but the excluded ops."""

    name = "partitioning"
    doors = ("export",)
    reports_segments = forced_fallback = True

    def compile(self, request):
        graph = torch.export.export(request.module, request.args).graph
        ops = [str(node.target) for node in graph.nodes if node.op == "call_function"]
        excluded = {op.removeprefix("torch.ops.") for op in self.exclusions(request)}
        runs = itertools.groupby(ops, excluded.__contains__)
        segments = self.cut([list(run) for is_excluded, run in runs if not is_excluded])
        fallbacks = dict.fromkeys(excluded.intersection(ops), "excluded")
        return Compiled(request.module, lambda: Placement(1, segments, fallbacks))

    def exclusions(self, request):
        return request.options.get("torch_executed_ops", ())

    def cut(self, segments):
        return segments


@broken("segments/fast/chain")
class WrongSegmentCount(Partitioning):
    def cut(self, segments):
        return [[op for segment in segments for op in segment]]


@broken("segments/fast/chain")
class IgnoredExclusion(Partitioning):
    def exclusions(self, request):
        return ()


@broken("operators/add/float32")
class SegmentsClaimedButNotShown(Partitioning):
    def compile(self, request):
        return Compiled(request.module)
