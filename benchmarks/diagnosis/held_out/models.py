"""Small networks."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(*widths, activation=nn.ReLU):
    """Linear layers at the even indices, and activations at the odd ones."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def indices(stop):
    return [str(index) for index in range(stop)]


def linears(model):
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


class Tabular(nn.Module):
    def __init__(self, outputs=5, width=64, activation=F.relu, dropout=0.0):
        super().__init__()
        self.fc1 = nn.Linear(20, width)
        self.fc2 = nn.Linear(width, width)
        self.out = nn.Linear(width, outputs)
        self.activation, self.dropout = activation, dropout

    def forward(self, x):
        x = F.dropout(self.activation(self.fc1(x)), self.dropout, self.training)
        return self.out(self.activation(self.fc2(x)))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3, padding=1)
        self.conv2 = nn.Conv2d(8, 16, 3)
        self.fc = nn.Linear(16 * 9, 32)
        self.head = nn.Linear(32, 4)

    def features(self, x):
        return F.relu(self.conv2(F.max_pool2d(F.relu(self.conv1(x)), 2))).flatten(1)

    def forward(self, x):
        return self.head(F.relu(self.fc(self.features(x))))


class BasicBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(x + self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))


def resnet():
    return named(
        stem=nn.Conv2d(1, 12, 3, stride=2, padding=1, bias=False),
        bn=nn.BatchNorm2d(12),
        relu=nn.ReLU(),
        block1=BasicBlock(12),
        block2=BasicBlock(12),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(12, 4),
    )


class Forecaster(nn.Module):
    def __init__(self, cell=nn.GRU, **options):
        super().__init__()
        self.rnn = cell(1, 24, batch_first=True, **options)
        self.head = nn.Linear(24, 1)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class CharTransformer(nn.Module):
    def __init__(self, width=32, depth=2, norm_first=True):
        super().__init__()
        self.embed = nn.Embedding(27, width)
        self.position = nn.Parameter(torch.zeros(16, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 2, 2 * width, 0.0, "gelu", batch_first=True, norm_first=norm_first
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, 27, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(16)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.lm_head(self.norm(x))


class AttentionPool(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, x, padding):
        scores = self.score(x).masked_fill(padding[..., None], -torch.inf)
        return (scores.softmax(1) * x).sum(1)


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(200, 24, padding_idx=0)
        self.pool = AttentionPool(24)
        self.classifier = nn.Linear(24, 2)

    def forward(self, tokens):
        return self.classifier(self.pool(self.embed(tokens), tokens == 0))


class LowRankAdapter(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.lora_a = nn.Linear(base.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))
