"""Architectures with ops that ResNet, MobileNet, ViT, BERT and GPT-2 do not use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _double_convolution(channels: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, width),
        nn.SiLU(),
        nn.Conv2d(width, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    """Upsamples once by transposed convolution, and once by interpolation."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.top = _double_convolution(3, width)
        self.middle = _double_convolution(width, 2 * width)
        self.bottom = _double_convolution(2 * width, 4 * width)
        self.rise = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.merge = _double_convolution(4 * width, width)
        self.head = nn.Conv2d(2 * width, classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        top = self.top(image)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = self.bottom(F.max_pool2d(middle, 2))
        merged = self.merge(torch.cat([middle, self.rise(bottom)], 1))
        return self.head(torch.cat([top, F.interpolate(merged, top.shape[2:], mode="bilinear")], 1))


class LSTMTagger(nn.Module):
    def __init__(self, vocabulary: int, width: int, tags: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, tags)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        states, (_, memory) = self.lstm(self.embedding(tokens))
        return self.head(states).log_softmax(-1), memory


class CachingDecoder(nn.Module):
    """A Llama-style block that writes its keys and values into buffers, one token a call."""

    keys: Tensor
    values: Tensor
    position: Tensor

    def __init__(self, vocabulary: int, width: int, capacity: int) -> None:
        super().__init__()
        self.size = width // 4  # four query heads share two key heads
        self.embedding = nn.Embedding(vocabulary, width)
        self.first_norm, self.second_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.qkv, self.out = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)
        self.register_buffer("keys", torch.zeros(1, 2, capacity, self.size))
        self.register_buffer("values", torch.zeros(1, 2, capacity, self.size))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, token: Tensor) -> Tensor:
        x = self.embedding(token)
        heads = self.qkv(self.first_norm(x)).unflatten(-1, (8, self.size)).transpose(1, 2)
        query, key, value = heads.split([4, 2, 2], 1)
        self.keys[:, :, self.position] = self._rotated(key)
        self.values.index_copy_(2, self.position, value)
        filled = torch.arange(self.keys.shape[2], device=x.device) <= self.position[:, None]
        attended = F.scaled_dot_product_attention(
            self._rotated(query), self.keys, self.values, filled, enable_gqa=True
        )
        self.position.add_(1)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, linear = self.up(self.second_norm(x)).chunk(2, -1)
        return F.linear(x + self.down(F.silu(gate) * linear), self.embedding.weight)

    def _rotated(self, x: Tensor) -> Tensor:
        angles = self.position * 1e4 ** (
            torch.arange(0, self.size, 2, device=x.device) / -self.size
        )
        cos, sin, (left, right) = angles.cos(), angles.sin(), x.chunk(2, -1)
        return torch.cat([left * cos - right * sin, right * cos + left * sin], -1).to(x.dtype)
