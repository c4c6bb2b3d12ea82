"""ViT, BERT, GPT-2 and Whisper. Each writes attention in another of the ways found in the wild."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _mlp(width: int, approximate: str = "none") -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, 4 * width),
        nn.GELU(approximate),
        nn.Linear(4 * width, width),
        nn.Dropout(0.1),
    )


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.view(*x.shape[:2], heads, -1).transpose(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().view(x.shape[0], x.shape[2], -1)


class ViTLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm1, self.norm2, self.mlp = nn.LayerNorm(width), nn.LayerNorm(width), _mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class TimmLayer(nn.Module):
    """A `ViTLayer` as timm writes it. Quantisers find its linear layers."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm1, self.norm2, self.mlp = nn.LayerNorm(width), nn.LayerNorm(width), _mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(_merge_heads(F.scaled_dot_product_attention(*parts.unbind())))
        return x + self.mlp(self.norm2(x))


class ViT(nn.Module):
    """ViT-B/16 by default."""

    def __init__(
        self,
        image: int = 224,
        patch: int = 16,
        width: int = 768,
        heads: int = 12,
        depth: int = 12,
        classes: int = 1000,
        layer: type[nn.Module] = ViTLayer,
    ) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, (image // patch) ** 2 + 1, width) / 10)
        self.layers = nn.Sequential(*(layer(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

    def forward(self, image: Tensor) -> Tensor:
        x = self.patches(image).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1) + self.positions
        return self.head(self.norm(self.layers(x))[:, 0])


class BertLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm1, self.norm2, self.mlp = nn.LayerNorm(width), nn.LayerNorm(width), _mlp(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (_split_heads(f(x), self.heads) for f in (self.query, self.key, self.value))
        x = self.norm1(x + self.out(_merge_heads(F.scaled_dot_product_attention(q, k, v, mask))))
        return self.norm2(x + self.mlp(x))


class Bert(nn.Module):
    """BERT-base by default. Token 0 is padding. Returns every state, and the pooled first one."""

    def __init__(
        self,
        vocabulary: int = 30522,
        length: int = 512,
        width: int = 768,
        heads: int = 12,
        depth: int = 12,
    ) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.kinds, self.norm = nn.Embedding(2, width), nn.LayerNorm(width, eps=1e-12)
        self.layers = nn.ModuleList(BertLayer(width, heads) for _ in range(depth))
        self.pooler = nn.Linear(width, width)
        self.position_ids: Tensor
        self.register_buffer("position_ids", torch.arange(length)[None])

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        x = self.words(tokens) + self.kinds(torch.zeros_like(tokens))
        x += self.positions(self.position_ids[:, : tokens.shape[1]])
        x, mask = self.norm(x), (tokens != 0)[:, None, None, :]
        for layer in self.layers:
            x = layer(x, mask)
        return x, self.pooler(x[:, 0]).tanh()


class GPT2Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp = _mlp(width, "tanh")

    def forward(self, x: Tensor, future: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).split(x.shape[-1], dim=2)
        q, k, v = (_split_heads(part, self.heads) for part in parts)
        scores = (q @ k.mT) * q.shape[-1] ** -0.5
        weights = scores.masked_fill(future, float("-inf")).softmax(dim=-1)
        x = x + self.out(_merge_heads(weights @ v))
        return x + self.mlp(self.norm2(x))


class GPT2(nn.Module):
    """GPT-2 small by default. Returns the logits, through the tied embedding."""

    def __init__(
        self,
        vocabulary: int = 50257,
        length: int = 1024,
        width: int = 768,
        heads: int = 12,
        depth: int = 12,
    ) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(GPT2Layer(width, heads) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens: Tensor) -> Tensor:
        steps = torch.arange(tokens.shape[1], device=tokens.device)
        x, future = self.words(tokens) + self.positions(steps), steps > steps[:, None]
        for layer in self.layers:
            x = layer(x, future)
        return self.head(self.norm(x))


class WhisperLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.key = heads, nn.Linear(width, width, bias=False)
        self.value, self.query, self.out = (nn.Linear(width, width) for _ in range(3))
        self.norm1, self.mlp, self.norm2 = nn.LayerNorm(width), _mlp(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        normed, scale = self.norm1(x), (x.shape[-1] // self.heads) ** -0.5
        parts = self.query(normed) * scale, self.key(normed), self.value(normed)
        q, k, v = (_split_heads(part, self.heads).contiguous() for part in parts)
        x = x + self.out(_merge_heads(F.scaled_dot_product_attention(q, k, v, scale=1.0)))
        x = x + self.mlp(self.norm2(x))
        return x.clamp(-64504, 64504) if x.dtype == torch.float16 else x


class WhisperEncoder(nn.Module):
    """Whisper-small's by default, as transformers computes it. It takes `2 * length` frames."""

    def __init__(
        self, length: int = 1500, width: int = 768, heads: int = 12, depth: int = 12
    ) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv1d(80, width, 3, 1, 1), nn.Conv1d(width, width, 3, 2, 1)
        self.positions = nn.Embedding(length, width)
        self.layers = nn.Sequential(*(WhisperLayer(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, mels: Tensor) -> Tensor:
        x = F.gelu(self.conv2(F.gelu(self.conv1(mels)))).permute(0, 2, 1)
        steps = torch.arange(self.positions.num_embeddings, device=x.device)
        return self.norm(self.layers(x + self.positions(steps)))
