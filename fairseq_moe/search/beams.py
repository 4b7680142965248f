"""The hypotheses in each place, as tensors that a step changes in place."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_moe.kernels.counting import counting


class Candidates(NamedTuple):
    """Hypotheses with one more word."""

    totals: Tensor
    """Sums of log-probabilities. An impossible candidate has -inf."""
    parents: Tensor
    words: Tensor


class Beams(NamedTuple):
    words: Tensor
    """(S, B) Each hypothesis's last."""
    positions: Tensor
    """(S, B) Of those words. A place that has finished stays at 0."""
    totals: Tensor
    """(S, B)"""
    idle: Tensor
    """(S, B) True where there is no hypothesis, and the total is -inf."""
    visible: Tensor
    """(S, B, L, B) Which beam held a hypothesis's ancestor at each position."""
    steps: Tensor
    """(S) Taken so far."""
    room: Tensor
    """(S) For finished hypotheses. A place has finished once it has none."""
    limits: Tensor
    """(S) The most words before the end of the sentence."""
    prefixes: Tensor
    """(S, P + 1) The words to begin with. Padding leaves a step free, and always comes last."""
    trail: Candidates
    """(S, L, 2 B) Of each step: the B candidates that went on, then the best B, which may end."""

    @classmethod
    def empty(
        cls, places: int, beam: int, length: int, prefix: int, device: torch.device
    ) -> "Beams":
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(places, *shape, dtype=dtype, device=device)

        steps = length, 2 * beam
        return cls(
            words=zeros(beam),
            positions=zeros(beam),
            totals=zeros(beam, dtype=torch.float32).fill_(-math.inf),
            idle=zeros(beam, dtype=torch.bool).fill_(True),
            visible=zeros(beam, max(length, 1), beam, dtype=torch.bool).fill_(True),
            steps=zeros(),
            room=zeros(),
            limits=zeros(),
            prefixes=zeros(prefix + 1),
            trail=Candidates(zeros(*steps, dtype=torch.float32), zeros(*steps), zeros(*steps)),
        )

    def start(self) -> None:
        """Give each place one hypothesis, with no word yet."""
        beam = self.words.size(1)
        self.totals[:, 0], self.idle[:, 0] = 0, False
        self.visible[:, :, 0] = torch.eye(beam, dtype=torch.bool, device=self.words.device)
        self.room.fill_(beam)

    def stop(self, places: Tensor) -> None:
        self.room.index_fill_(0, places, 0)
        self.positions.index_fill_(0, places, 0)
        self.totals.index_fill_(0, places, -math.inf)
        self.idle.index_fill_(0, places, True)

    def tensors(self) -> list[Tensor]:
        return [*self[:-1], *self.trail]

    def advance(self, candidates: Candidates, eos: int) -> None:
        """Of these (S, 2 B), best first, the first B may end, and the first B others go on."""
        (places, beam), device = self.words.shape, self.words.device
        rows, beams = counting(places, device), counting(beam, device)
        ending = (candidates.words == eos) & (candidates.totals > -math.inf)
        going_on = ending.argsort(dim=1, stable=True)[:, :beam]
        ranks = torch.cat((going_on, beams.expand(places, -1)), 1)
        chosen = [each.gather(1, ranks) for each in candidates]
        for trail, values in zip(self.trail, chosen, strict=True):
            trail[rows, self.steps] = values
        totals, parents, words = (each[:, :beam] for each in chosen)

        self.steps.add_(self.room > 0)
        self.room.sub_(ending[:, :beam].sum(1)).masked_fill_(totals[:, 0] == -math.inf, 0)
        finished = self.room[:, None] <= 0
        self.words.copy_(words)
        self.totals.copy_(totals).masked_fill_(finished, -math.inf)
        self.idle.copy_(self.totals == -math.inf)
        self.positions.copy_(self.steps[:, None]).masked_fill_(finished, 0)
        own_slots = torch.add(beams, self.positions, alpha=beam)[..., None]
        inherited = self.visible[rows[:, None], parents].flatten(2).scatter_(2, own_slots, True)
        self.visible.copy_(inherited.view_as(self.visible))

    def history(self, pad: int) -> Tensor:
        """(S, B, L - 1) Each hypothesis's words, padded on the left."""
        beam, length = self.words.size(1), self.visible.size(2) - 1
        words = (self.visible[:, :, 1:] * self.trail.words[:, None, :-1, :beam]).sum(-1)
        index = counting(length, words.device) + (self.positions[..., None] - length)
        return words.gather(2, index.clamp_min(0)).masked_fill_(index < 0, pad)
