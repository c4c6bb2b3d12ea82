"""Whole texts, in which the caller keeps, swaps or resets the cache between steps."""

import functools

import torch
from torch import nn

from refcompiler.testing.adapters import TORCH_COMPILE
from refcompiler.testing.contracts import Contract
from refcompiler.testing.requirements import DYNAMIC_SHAPES

from .caches import CACHE, CAPACITY, Buffered, growing, heads, step


class Stateless(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Script(nn.Module):
    """A series of calls as one eager module, for the oracle."""

    def __init__(self, script, model):
        super().__init__()
        self.script, self.model = script, model

    def forward(self, *args):
        return self.script(self.model, self.model, *args)


class Texts(Contract):
    area = "decoding/texts/float32"
    requirement = "3.4"
    dtype = torch.float32

    def setUp(self):
        self.require(self.dtype in (self.adapter.dtypes or [self.dtype]), str(self.dtype))
        draw = torch.default_generator
        self.tokens = [
            [*(x.draw("opt", draw, self.device) for x in heads(1, self.dtype)), position.clone()]
            for position in torch.arange(CAPACITY, device=self.device)
        ]

    def cache(self):
        return [torch.randn(CACHE).to(self.device, self.dtype) for _ in range(2)]

    def check(self, script, model, *caches, frontends=None):
        """`script(run, model, tokens, *caches)` must give with a compiled `run` what eager does."""
        model = model.to(self.device, self.dtype)
        for frontend in frontends or self.adapter.doors:
            example = [*(self.cache() if caches else ()), *self.tokens[0]]
            run = self.compile(model, *example, door=frontend)
            compiled = functools.partial(script, run, model)
            self.assert_agrees(compiled, Script(script, model), self.tokens, *caches)

    def test_two_caches(self):
        def script(run, model, tokens, first, second):
            turns = zip([first, first, first, second] * 4, tokens, strict=True)
            return [run(*cache, *token).clone() for cache, token in turns]

        self.check(script, Stateless(step), self.cache(), self.cache())

    def test_reset_inputs(self):
        def script(run, model, tokens, cache):
            results = [run(*cache, *token).clone() for token in tokens[:5]]
            for x in cache:
                x.zero_()
            return results + [run(*cache, *token).clone() for token in tokens[5:]]

        self.check(script, Stateless(step), self.cache())

    def test_reset_buffers(self):
        """Only under torch.compile are the buffers sure to be those of the caller's module."""

        def script(run, model, tokens):
            results = [run(*token).clone() for token in tokens[:5]]
            model.keys.zero_()
            results += [run(*token).clone() for token in tokens[5:10]]
            old, model.values = model.values, torch.ones_like(model.values)
            results += [run(*token).clone() for token in tokens[10:]]
            return results, old.clone(), model.keys.clone(), model.values.clone()

        self.check(script, Buffered(step), frontends=[TORCH_COMPILE])

    def test_two_models(self):
        def script(run, model, tokens):
            return [run[i % 2](*token).clone() for i, token in enumerate(tokens)]

        for frontend in self.adapter.doors:
            models = nn.ModuleList([Buffered(step), Buffered(step)]).to(self.device, self.dtype)
            runs = [self.compile(model, *self.tokens[0], door=frontend) for model in models]
            compiled = functools.partial(script, runs, models)
            self.assert_agrees(compiled, Script(script, models), self.tokens)

    def test_growing(self):
        self.require(DYNAMIC_SHAPES in self.adapter.claimed_profiles(), "dynamic shapes")

        def script(run, model, tokens, cache):
            results = []
            for q, k, v, _ in tokens:
                result, *cache = (x.clone() for x in run(*cache, q, k, v))
                results.append(result)
            return results, cache

        self.check(script, Stateless(growing), self.cache(), frontends=[TORCH_COMPILE])


class HalfTexts(Texts):
    area = "decoding/texts/float16"
    tier = "full"
    dtype = torch.float16
