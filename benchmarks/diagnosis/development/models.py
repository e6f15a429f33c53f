"""Small, correct models that programs share."""

import math
from itertools import pairwise

import torch
from torch import nn

from benchmarks.diagnosis.development.data import VOCABULARY


def mlp(*widths, activation=nn.ReLU, norm=None, dropout=0.0):
    """Without norm or dropout, linear layers have even names and activations odd ones."""
    layers = []
    for before, after in pairwise(widths[:-1]):
        layers.append(nn.Linear(before, after))
        if norm:
            layers.append(norm(after))
        layers.append(activation())
        if dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


class ConvNet(nn.Module):
    """Convolutions at ``features.0`` and ``features.3``, then a two-layer ``classifier``."""

    def __init__(self, classes=10):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        )
        self.classifier = mlp(144, 64, classes)

    def forward(self, images):
        return self.classifier(self.features(images).flatten(1))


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


class ResNet(nn.Module):
    def __init__(self, width=16, classes=10):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        )
        self.blocks = nn.Sequential(BasicBlock(width), BasicBlock(width))
        self.fc = nn.Linear(width, classes)

    def forward(self, images):
        return self.fc(self.blocks(self.stem(images)).mean((2, 3)))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = mlp(width, width, width, activation=nn.GELU)

    def forward(self, x):
        return x + self.branch(x)


def residual_mlp(outputs, depth=4, width=48, block=Residual):
    return nn.Sequential(
        nn.Linear(20, width), *(block(width) for _ in range(depth)), nn.Linear(width, outputs)
    )


class Recurrent(nn.Module):
    """Classifies a sequence of sensor readings from its last state."""

    def __init__(self, cell=nn.LSTM, width=32, batch_first=True, **options):
        super().__init__()
        self.rnn = cell(3, width, batch_first=batch_first, **options)
        self.head = nn.Linear(width * (1 + self.rnn.bidirectional), 4)

    def forward(self, readings):
        return self.head(self.rnn(readings)[0][:, -1])


class RecurrentLM(nn.Module):
    def __init__(self, cell=nn.LSTM, width=64):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32)
        self.rnn = cell(32, width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0])


class Attention(nn.Module):
    def __init__(self, width, heads=2):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x, hidden):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / math.sqrt(q.size(-1))).masked_fill(hidden, -math.inf)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = mlp(width, 2 * width, width, activation=nn.GELU)

    def forward(self, x, hidden):
        x = x + self.attention(self.norm1(x), hidden)
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    """A pre-norm causal transformer over characters."""

    def __init__(self, width=32, depth=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.position = nn.Embedding(32, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens):
        places = torch.arange(tokens.size(1))
        x = self.embedding(tokens) + self.position(places)
        for block in self.blocks:
            x = block(x, places > places[:, None])
        return self.head(self.norm(x))


class TextClassifier(nn.Module):
    """A transformer encoder over word ids, of which 0 is padding."""

    def __init__(self, width=32):
        super().__init__()
        self.embedding = nn.Embedding(2001, width, padding_idx=0)
        self.block = Block(width)
        self.head = nn.Linear(width, 4)

    def forward(self, words):
        return self.head(self.block(self.embedding(words), (words == 0)[:, None, None]).mean(1))
