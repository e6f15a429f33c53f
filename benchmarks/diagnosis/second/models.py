"""Small networks of the usual families."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def mlp(*widths, activation=nn.ReLU):
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def numbered(stop):
    """The names of the first layers of a ``Sequential``."""
    return [str(index) for index in range(stop)]


def initialise(model, scheme):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            scheme(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


class Perceptron(nn.Module):
    def __init__(self, inputs=20, outputs=5, width=64, activation=F.relu):
        super().__init__()
        self.fc1 = nn.Linear(inputs, width)
        self.fc2 = nn.Linear(width, width)
        self.fc3 = nn.Linear(width, outputs)
        self.activation = activation

    def forward(self, x):
        return self.fc3(self.activation(self.fc2(self.activation(self.fc1(x)))))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3, padding=1)
        self.conv2 = nn.Conv2d(8, 16, 3, padding=1)
        self.fc = nn.Linear(64, 32)
        self.head = nn.Linear(32, 4)

    def features(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        return F.max_pool2d(F.relu(self.conv2(x)), 2).flatten(1)

    def forward(self, x):
        return self.head(F.relu(self.fc(self.features(x))))


class BasicBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(x + self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 8, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(BasicBlock(8), BasicBlock(8))
        self.head = nn.Linear(128, 4)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).flatten(1))


class Recurrent(nn.Module):
    def __init__(self, cell=nn.LSTM, outputs=3, **options):
        super().__init__()
        self.rnn = cell(1, 32, batch_first=True, **options)
        self.head = nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = mlp(width, 2 * width, width, activation=nn.GELU)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, width=32, embedding_std=0.02, tied=False):
        super().__init__()
        self.tokens = nn.Embedding(128, width)
        self.positions = nn.Embedding(16, width)
        self.blocks = nn.Sequential(Attention(width), Attention(width))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 128, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=embedding_std)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, x):
        x = self.tokens(x) + self.positions(torch.arange(x.shape[1]))
        return self.head(self.norm(self.blocks(x)))


class BagOfWords(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.words = nn.Embedding(1000, 16, sparse=sparse)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.words(x).mean(1))
