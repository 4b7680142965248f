"""What a decoder remembers between steps: keys and values, (B, H, L, d)."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairseq_moe.kernels.transfer import on_device

KeysValues = tuple[Tensor, Tensor]

SPARE_STEPS = 16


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

    def open_step(self) -> None:
        """A row holds one hypothesis, so self-attention needs no mask."""

    def select(self, rows: Tensor) -> None:
        for layer in self.layers.values():
            for name, pair in vars(layer).items():
                setattr(layer, name, pair and (pair[0][rows], pair[1][rows]))


@dataclass
class _SlotCache(LayerCache):
    """`target` is a preallocated buffer, whose first `used` slots are filled."""

    used: int = 0

    def extend(self, new: KeysValues) -> KeysValues:
        start, self.used = self.used, self.used + new[0].size(2)
        assert self.target is not None
        keys, values = self.target[0][:, :, : self.used], self.target[1][:, :, : self.used]
        keys[:, :, start:], values[:, :, start:] = new
        return keys, values


class BeamCache:
    """A sentence's hypotheses share one row, and a mask gives each the slots of its ancestors.

    So the source is held once, and choosing new beams moves no key or value.
    """

    def __init__(self, layer_count: int, empty: Tensor, beam: int) -> None:
        """`empty` is (B, H, 0, d)."""
        self.layers = {index: _SlotCache(target=(empty, empty)) for index in range(layer_count)}
        self._ancestors = np.zeros((len(empty), 1, 0), bool)
        self._capacity, self._beam, self._device = 0, beam, empty.device

    def open_step(self) -> Tensor | None:
        """Give each hypothesis a new slot, and return the mask of self-attention."""
        sentences, beams, used = self._ancestors.shape
        if used + beams > self._capacity:
            self._compact()
        own = np.broadcast_to(np.eye(beams, dtype=bool), (sentences, beams, beams))
        self._ancestors = np.concatenate((self._ancestors, own), 2)
        return None if self._beam == 1 else on_device(self._ancestors[:, None], self._device)

    def reorder(self, sentences: NDArray | None, parents: NDArray) -> None:
        rows = np.arange(len(parents))
        self._ancestors = self._ancestors[
            (rows if sentences is None else sentences)[:, None], parents
        ]
        if sentences is None:
            return
        moved = (sentences != rows).nonzero()[0]
        gaps, fillers = on_device(moved, self._device), on_device(sentences[moved], self._device)

        def shrunk(tensor: Tensor) -> Tensor:
            if len(moved):
                tensor[gaps] = tensor[fillers]
            return tensor[: len(rows)]

        for layer in self.layers.values():
            assert layer.target
            layer.source = layer.source and (shrunk(layer.source[0]), shrunk(layer.source[1]))
            layer.target = shrunk(layer.target[0]), shrunk(layer.target[1])

    def _compact(self) -> None:
        """Move to larger buffers, without the slots that no hypothesis descends from."""
        live = self._ancestors.any(1)
        used = int(live.sum(1).max())
        slots = (~live).argsort(1, kind="stable")[:, :used]
        self._ancestors = np.take_along_axis(self._ancestors, slots[:, None], 2)
        self._capacity = used + max(SPARE_STEPS * self._beam, used // 4)
        index = on_device(slots, self._device)[:, None, :, None]

        def moved(old: Tensor) -> Tensor:
            sentences, heads, _, width = old.shape
            new = old.new_empty(sentences, heads, self._capacity, width)
            new[:, :, :used] = old.gather(2, index.expand(-1, heads, -1, width))
            return new

        for layer in self.layers.values():
            assert layer.target
            layer.target, layer.used = (moved(layer.target[0]), moved(layer.target[1])), used
