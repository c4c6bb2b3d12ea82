"""ResNet, MobileNetV3 and ConvNeXt, with the in-place ops that the usual implementations have."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def _conv(
    inputs: int,
    outputs: int,
    size: int,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] | None = nn.ReLU,
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    # Keeps activations near unit size, so that the outputs still depend on the input.
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu" if activation else "linear")
    after = [activation(inplace=True)] if activation else []
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *after)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        self.branch = nn.Sequential(
            _conv(inputs, width, 1),
            _conv(width, width, 3, stride),
            _conv(width, outputs, 1, activation=None),
        )
        resizes = stride != 1 or inputs != outputs
        self.shortcut = (
            _conv(inputs, outputs, 1, stride, activation=None) if resizes else nn.Identity()
        )
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        out = self.branch(x)
        out += self.shortcut(x)
        return self.relu(out)


class ResNet(nn.Sequential):
    """ResNet-50 by default."""

    def __init__(
        self, depths: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000
    ) -> None:
        super().__init__(_conv(3, width, 7, 2), nn.MaxPool2d(3, 2, 1))
        channels = width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                self.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        self.extend(
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
        )


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = max(8, (channels // 4 + 7) // 8 * 8)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.ReLU(),
            nn.Conv2d(squeezed, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class InvertedResidual(nn.Module):
    def __init__(
        self,
        inputs: int,
        size: int,
        hidden: int,
        outputs: int,
        gated: bool,
        hard: bool,
        stride: int,
    ) -> None:
        super().__init__()
        activation = nn.Hardswish if hard else nn.ReLU
        self.is_residual = stride == 1 and inputs == outputs
        self.branch = nn.Sequential(
            _conv(inputs, hidden, 1, activation=activation) if hidden != inputs else nn.Identity(),
            _conv(hidden, hidden, size, stride, hidden, activation),
            SqueezeExcite(hidden) if gated else nn.Identity(),
            _conv(hidden, outputs, 1, activation=None),
        )

    def forward(self, x: Tensor) -> Tensor:
        out = self.branch(x)
        if self.is_residual:
            out += x
        return out


# Kernel size, hidden channels, output channels, squeeze-excite, hardswish, stride.
Block = tuple[int, int, int, bool, bool, int]

_LARGE: Sequence[Block] = (
    (3, 16, 16, False, False, 1),
    (3, 64, 24, False, False, 2),
    (3, 72, 24, False, False, 1),
    (5, 72, 40, True, False, 2),
    *[(5, 120, 40, True, False, 1)] * 2,
    (3, 240, 80, False, True, 2),
    (3, 200, 80, False, True, 1),
    *[(3, 184, 80, False, True, 1)] * 2,
    (3, 480, 112, True, True, 1),
    (3, 672, 112, True, True, 1),
    (5, 672, 160, True, True, 2),
    *[(5, 960, 160, True, True, 1)] * 2,
)


class MobileNet(nn.Sequential):
    """MobileNetV3-Large by default."""

    def __init__(
        self, blocks: Sequence[Block] = _LARGE, head: int = 1280, classes: int = 1000
    ) -> None:
        super().__init__(_conv(3, 16, 3, 2, activation=nn.Hardswish))
        channels = 16
        for block in blocks:
            self.append(InvertedResidual(channels, *block))
            channels = block[2]
        self.extend(
            nn.Sequential(
                _conv(channels, 6 * channels, 1, activation=nn.Hardswish),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
                nn.Linear(6 * channels, head),
                nn.Hardswish(inplace=True),
                nn.Dropout(0.2, inplace=True),
                nn.Linear(head, classes),
            )
        )


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # timm starts this at 1e-6, which would hide any error in the branch.
        self.gamma = nn.Parameter(torch.rand(width) / 2)
        self.conv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, 1e-6)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        out = self.mlp(self.norm(self.conv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return out * self.gamma.reshape(1, -1, 1, 1) + x


class ConvNeXt(nn.Sequential):
    """ConvNeXt-T by default, as timm computes it."""

    def __init__(
        self, depths: Sequence[int] = (3, 3, 9, 3), width: int = 96, classes: int = 1000
    ) -> None:
        super().__init__(nn.Conv2d(3, width, 4, 4), LayerNorm2d(width, 1e-6))
        for stage, depth in enumerate(depths):
            if stage:
                self.extend([LayerNorm2d(width, 1e-6), nn.Conv2d(width, 2 * width, 2, 2)])
                width *= 2
            self.extend(ConvNeXtBlock(width) for _ in range(depth))
        self.extend([nn.AdaptiveAvgPool2d(1), LayerNorm2d(width, 1e-6), nn.Flatten()])
        self.append(nn.Linear(width, classes))
