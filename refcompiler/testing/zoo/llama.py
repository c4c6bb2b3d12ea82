"""Llama with a static cache, as transformers computes it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)
        return self.weight * wide.to(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def repeat_heads(x: Tensor, times: int) -> Tensor:
    batch, heads, length, size = x.shape
    x = x.unsqueeze(2).expand(batch, heads, times, length, size)
    return x.reshape(batch, heads * times, length, size)


class LlamaLayer(nn.Module):
    def __init__(self, width: int, hidden: int, cache: tuple[int, int, int, int]) -> None:
        super().__init__()
        self.size, shared = cache[3], cache[1] * cache[3]
        self.groups = width // shared
        self.query, self.key, self.value, self.out, self.gate, self.up = (
            nn.Linear(width, outputs, bias=False)
            for outputs in (width, shared, shared, width, hidden, hidden)
        )
        self.down = nn.Linear(hidden, width, bias=False)
        self.norm1, self.norm2 = RMSNorm(width), RMSNorm(width)
        self.keys, self.values = nn.Buffer(torch.zeros(cache)), nn.Buffer(torch.zeros(cache))

    def forward(
        self, x: Tensor, positions: Tensor, mask: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        normed = self.norm1(x)
        q, k, v = (
            f(normed).view(*x.shape[:2], -1, self.size).transpose(1, 2)
            for f in (self.query, self.key, self.value)
        )
        self.keys.index_copy_(2, positions, _rotated(k, cos, sin))
        self.values.index_copy_(2, positions, v)
        k, v = repeat_heads(self.keys, self.groups), repeat_heads(self.values, self.groups)
        attended = F.scaled_dot_product_attention(_rotated(q, cos, sin), k, v, mask)
        x = x + self.out(attended.transpose(1, 2).reshape(x.shape))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """1.2 billion parameters by default. Caches `tokens` from the 0-dim position `start` on.

    Returns the last token's logits, through the tied embedding.
    """

    def __init__(
        self,
        vocabulary: int = 128256,
        capacity: int = 2048,
        width: int = 2048,
        heads: int = 32,
        key_heads: int = 8,
        depth: int = 16,
        batch: int = 1,
    ) -> None:
        super().__init__()
        self.capacity, size = capacity, width // heads
        self.words = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(
            LlamaLayer(width, 4 * width, (batch, key_heads, capacity, size)) for _ in range(depth)
        )
        self.norm = RMSNorm(width)
        self.frequencies = nn.Buffer(5e5 ** (torch.arange(0, size, 2).float() / -size))
        # At this scale the logits depend on the cache, and not only on the last token.
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=width**-0.5)

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        x = self.words(tokens)
        positions = start + torch.arange(tokens.shape[1], device=x.device)
        mask = (torch.arange(self.capacity, device=x.device) <= positions[:, None])[None, None]
        angles = positions[None, None, :, None].float() * self.frequencies.float()
        angles = torch.cat((angles, angles), -1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, positions, mask, cos, sin)
        return F.linear(self.norm(x)[:, -1:], self.words.weight)
