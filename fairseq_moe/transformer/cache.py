"""What a decoder remembers between steps: keys and values, (B, H, L, d)."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from fairseq_moe.kernels.attention import store

KeysValues = tuple[Tensor, Tensor]


@dataclass
class LayerCache:
    source: KeysValues | None = None
    target: KeysValues | None = None

    def extend(self, new: KeysValues) -> KeysValues:
        """Append this step's keys and values, and return them all."""
        if self.target is not None:
            new = torch.cat((self.target[0], new[0]), 2), torch.cat((self.target[1], new[1]), 2)
        self.target = new
        return new


class RowCache:
    """For a search that makes each hypothesis a row of the batch."""

    def __init__(self) -> None:
        self.layers: dict[int, LayerCache] = defaultdict(LayerCache)

    def select(self, rows: Tensor) -> None:
        for layer in self.layers.values():
            for name, pair in vars(layer).items():
                setattr(layer, name, pair and (pair[0][rows], pair[1][rows]))


@dataclass
class SlotCache(LayerCache):
    """A sentence's hypotheses share one row, with a slot for each at each position.

    A mask gives a hypothesis the slots of its ancestors, so choosing new beams moves nothing.
    `target` is (S, L, beams, H, d).
    """

    where: Tensor | None = None
    """This step's positions (S, beams), or if it leaves rows out, their slots among all (T)."""

    def extend(self, new: KeysValues) -> KeysValues:
        assert self.target is not None and self.where is not None
        for slots, rows in zip(self.target, new, strict=True):
            if self.where.dim() == 1:
                slots.flatten(0, 2).index_copy_(0, self.where, rows[:, :, 0].to(slots.dtype))
            else:
                store(slots, self.where, rows.transpose(1, 2))
        keys, values = (slots.flatten(1, 2).transpose(1, 2) for slots in self.target)
        return keys, values
