"""BERT with its masked-language-model head, written as if for one big device."""

from __future__ import annotations

from dataclasses import dataclass

import plait as flow
from plait import Tensor, nn
from plait.nn import functional as F


@dataclass(frozen=True)
class Config:
    vocabulary: int
    positions: int
    segments: int
    width: int
    hidden: int
    layers: int
    heads: int
    padding: int | None = 0
    dropout: float = 0.0
    epsilon: float = 1e-12
    gelu: str = "none"


class Dense(nn.Module):
    """An nn.Linear that draws no weights, since they will be loaded."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(flow.empty(outputs, inputs))
        self.bias = nn.Parameter(flow.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Embeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.words = nn.Parameter(flow.empty(config.vocabulary, config.width))
        self.positions = nn.Parameter(flow.empty(config.positions, config.width))
        self.segments = nn.Parameter(flow.empty(config.segments, config.width))
        self.norm = nn.LayerNorm(config.width, config.epsilon)

    def forward(self, tokens: Tensor) -> Tensor:
        """Every sequence is one segment."""
        words = F.embedding(tokens, self.words, self.config.padding)
        x = self.norm(words + (self.positions[: tokens.shape[1]] + self.segments[0]))
        return F.dropout(x, self.config.dropout, self.training)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.query, self.key, self.value, self.mix = (Dense(width, width) for _ in range(4))
        self.mix_norm = nn.LayerNorm(width, config.epsilon)
        self.up, self.down = Dense(width, config.hidden), Dense(config.hidden, width)
        self.down_norm = nn.LayerNorm(width, config.epsilon)

    def forward(self, x: Tensor) -> Tensor:
        dropout = self.config.dropout if self.training else 0.0
        q, k, v = (
            each(x).unflatten(2, (self.config.heads, -1)).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
        x = self.mix_norm(x + F.dropout(self.mix(attended.transpose(1, 2).flatten(2)), dropout))
        hidden = F.gelu(self.up(x), approximate=self.config.gelu)
        output: Tensor = self.down_norm(x + F.dropout(self.down(hidden), dropout))
        return output


class Head(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gelu = config.gelu
        self.dense = Dense(config.width, config.width)
        self.norm = nn.LayerNorm(config.width, config.epsilon)
        self.bias = nn.Parameter(flow.empty(config.vocabulary))

    def forward(self, x: Tensor, words: Tensor) -> Tensor:
        return F.linear(self.norm(F.gelu(self.dense(x), approximate=self.gelu)), words, self.bias)


class BERT(nn.Module):
    """Its weights have yet to be loaded."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embeddings = Embeddings(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.head = Head(config)

    def forward(self, tokens: Tensor, places: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of predicting `targets` at `places`. Both are [batch, count]."""
        x = self.embeddings(tokens)
        for block in self.blocks:
            x = block(x)
        # The logits are the largest tensor by far, so only those that count are computed.
        asked = x.gather(1, places.unsqueeze(2).expand(-1, -1, x.shape[2]))
        return F.cross_entropy(self.head(asked, self.embeddings.words).transpose(1, 2), targets)
