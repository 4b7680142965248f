"""What a decoder remembers between steps."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

KeysValues = tuple[Tensor, Tensor]


@dataclass
class LayerCache:
    source: KeysValues | None = None
    target: KeysValues | None = None

    def extend(self, new: KeysValues) -> KeysValues:
        """Append this step's keys and values (B, H, 1, d), and return them all."""
        if self.target is not None:
            new = torch.cat((self.target[0], new[0]), 2), torch.cat((self.target[1], new[1]), 2)
        self.target = new
        return new


@dataclass
class DecoderCache:
    layers: dict[int, LayerCache] = field(default_factory=dict)

    def layer(self, index: int) -> LayerCache:
        return self.layers.setdefault(index, LayerCache())

    def select(self, rows: Tensor) -> None:
        for layer in self.layers.values():
            for name, pair in vars(layer).items():
                setattr(layer, name, (pair[0][rows], pair[1][rows]))
