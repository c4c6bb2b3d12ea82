"""A diffusion U-Net, a detector and a mixture of experts, whose sizes vary with calls or data."""

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Cases, Dynamic, Guarded, Net, Random

cases = Cases("dynamic-models", one_frontend=True)
BATCH, SIDE = Dynamic(1, 2, 3), Guarded(6, 8, 13)


class DiffusionUNet(nn.Module):
    """One level down and up, conditioned on a time step and, by attention, on a prompt."""

    def __init__(self):
        super().__init__()
        self.stem, self.down = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 3, 2, 1)
        self.time, self.prompt = nn.Linear(8, 8), nn.Linear(6, 16)
        self.inner_norm, self.outer_norm = nn.GroupNorm(2, 8), nn.GroupNorm(4, 16)
        self.head = nn.Conv2d(16, 4, 3, padding=1)

    def forward(self, latents, step, prompt):
        angles = step[:, None] * torch.exp(-torch.arange(4, device=step.device))
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        skip = self.stem(latents)
        x = self.down(F.silu(skip + time[..., None, None]))
        pixels = self.inner_norm(x).flatten(2).mT[:, None]
        attended = F.scaled_dot_product_attention(
            pixels, *self.prompt(prompt)[:, None].chunk(2, -1)
        )
        x = F.interpolate(x + attended[:, 0].mT.reshape(x.shape), skip.shape[2:], mode="bilinear")
        return self.head(F.silu(self.outer_norm(torch.cat([x, skip], 1))))


STEP = Random(BATCH, dtype=torch.int64, within=(0, 50))
inputs = Random(BATCH, 4, SIDE, SIDE), STEP, Random(BATCH, 5, 6)
cases.add("diffusion-unet", Net(DiffusionUNet), *inputs, segments=1)


class Detector(nn.Module):
    """Decodes a box at each pixel that is bright enough. A threshold on the input cannot round."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 5, 1))

    def forward(self, image):
        places = (image[0, 0] > 1).nonzero()
        found = self.head(image)[0].permute(1, 2, 0)[places[:, 0], places[:, 1]]
        centres, sizes = places.flip(1) + found[:, :2].sigmoid(), found[:, 2:4].exp()
        return torch.cat([centres - sizes / 2, centres + sizes / 2], 1), found[:, 4].sigmoid()


cases.add("detector", Net(Detector), Random(1, 3, SIDE, SIDE), may_fall_back=True)


class MixtureOfExperts(nn.Module):
    """Each token goes to two of four experts. Their scores are an input, so no tie can round."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 8)) for _ in range(4)
        )

    def forward(self, tokens, scores):
        weights, chosen = scores.topk(2)
        weights, total = weights.softmax(-1), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            total.index_add_(0, rows, expert(tokens[rows]) * weights[rows, ranks, None])
        return total


TOKENS = Dynamic(1, 6, 20)
inputs = Random(TOKENS, 8), Random(TOKENS, 4)
cases.add("mixture-of-experts", Net(MixtureOfExperts), *inputs, may_fall_back=True)
