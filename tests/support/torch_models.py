"""Small PyTorch models, each with a way to draw its inputs at any sizes."""

import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 3))
        self.register_buffer("shift", torch.randn(6))
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.layers(x - self.shift) * self.temperature


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2, self.norm2 = nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4)
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(4, 5)

    def forward(self, image):
        x = nn.functional.max_pool2d(self.norm1(self.conv1(image)).relu(), 2)
        return self.head(self.pool(self.norm2(self.conv2(x)).relu()).flatten(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(8), nn.LayerNorm(8)
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        heads = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(20, 8), nn.Embedding(32, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids) + self.positions(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(x)}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
        )

    def forward(self, x):
        return self.encoder(x)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 4, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.gru(x)


def _sequence(batch, length):
    return {"x": torch.randn(batch, length, 8)}


INPUTS = {
    Mlp: lambda batch, _: {"x": torch.randn(batch, 6)},
    Cnn: lambda batch, _: {"image": torch.randn(batch, 3, 12, 12)},
    Transformer: lambda batch, length: {"ids": torch.randint(20, (batch, length))},
    **dict.fromkeys([Encoder, Lstm, Gru], _sequence),
}


def build(kind):
    torch.manual_seed(0)
    return kind()
