"""The GPU check's models, in plain PyTorch with random weights."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional

_VOCABULARY, _TOKENS, _WIDTH, _HEADS = 30522, 128, 768, 12


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(),
            _convolution(width, width, 3, stride),
            nn.ReLU(),
            _convolution(width, 4 * width, 1),
        )
        self.skip = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.body(x) + self.skip(x))


def _resnet50() -> nn.Module:
    layers, inputs = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.merge = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.expand = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))
        self.first, self.second = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = self.first(x + self.merge(attended))
        return self.second(x + self.expand(x))


class _Bert(nn.Module):
    """The size of BERT base."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = (
            nn.Embedding(_VOCABULARY, _WIDTH),
            nn.Parameter(torch.randn(_TOKENS, _WIDTH)),
        )
        self.layers = nn.Sequential(nn.LayerNorm(_WIDTH), *(_Encoder() for _ in range(12)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(self.words(x) + self.places)


class _Cut(nn.Module):
    """Like a detector: a backbone, then a head on as many places as the data selects."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            _convolution(3, 256, 7, 4), *(_Bottleneck(256, 64, 1) for _ in range(6))
        )
        self.head = nn.Sequential(
            nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 91)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.backbone(x).flatten(2)[0].T
        # A score has the sign of a pixel, so that every precision chooses the same places.
        scores = (1 + features.mean(1)) * x[0, 0, ::4, ::4].flatten()
        chosen = torch.nonzero(scores > 0)[:, 0]
        return self.head(features[chosen])


_MODELS = {"resnet50": _resnet50, "bert": _Bert, "cut": _Cut}


def make(name: str) -> tuple[nn.Module, torch.Tensor]:
    """A model and its input at batch 1, the same in every process."""
    torch.manual_seed(0)
    example = torch.randint(_VOCABULARY, (1, _TOKENS)) if name == "bert" else torch.randn(1, 3, 224, 224)
    return _MODELS[name]().eval().requires_grad_(False), example
