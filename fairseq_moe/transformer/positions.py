"""A vector for each position in a sentence, as fairseq's transformer has it."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_moe.errors import InputError
from fairseq_moe.transformer.basics import Embedding
from fairseq_moe.transformer.config import PADDING_ID

FIRST_ROW = PADDING_ID + 1  # Where fairseq starts to count.


def _sinusoids(length: int, width: int) -> Tensor:
    """The sines of half as many wavelengths as `width`, then their cosines."""
    half = width // 2
    rates = (torch.arange(half, dtype=torch.float32) * -(math.log(10_000) / (half - 1))).exp()
    angles = torch.arange(FIRST_ROW, FIRST_ROW + length, dtype=torch.float32)[:, None] * rates
    return F.pad(torch.cat((angles.sin(), angles.cos()), 1), (0, width % 2))


def marian_sinusoids(length: int, width: int) -> Tensor:
    """Marian counts from 0, and has slightly shorter wavelengths."""
    rates = 10_000 ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.arange(length)[:, None] * rates
    return torch.cat((angles.sin(), angles[:, : width // 2].cos()), 1)


class SinusoidalPositions(nn.Module):
    table: Tensor

    def __init__(
        self, max_length: int, width: int, formula: Callable[[int, int], Tensor] = _sinusoids
    ) -> None:
        super().__init__()
        table = formula(max_length, width).to(torch.get_default_dtype())
        self.register_buffer("table", table, persistent=False)
        self._formula = formula
        self._outgrown: list[Tensor] = []  # A CUDA graph may still read them.

    def forward(self, positions: Tensor, length: int) -> Tensor:
        """(...) positions from 0, all below `length` -> (..., D)"""
        if length > len(self.table):
            self._outgrown.append(self.table)
            self.table = self._formula(2 * length, self.table.size(1)).to(self.table)
        return F.embedding(positions, self.table)


class LearnedPositions(Embedding):
    def __init__(self, max_length: int, width: int) -> None:
        super().__init__(FIRST_ROW + max_length, width, PADDING_ID)
        nn.init.normal_(self.weight, std=width**-0.5)
        nn.init.zeros_(self.weight[PADDING_ID])

    def forward(self, positions: Tensor, length: int) -> Tensor:  # type: ignore[override]
        limit = self.num_embeddings - FIRST_ROW
        if length > limit and positions.max() >= limit:  # Padding alone may pass the limit.
            raise InputError(
                f"a sample with its markers is longer than the model's {limit} learned positions; "
                "shorten the samples."
            )
        return super().forward(positions + FIRST_ROW)
