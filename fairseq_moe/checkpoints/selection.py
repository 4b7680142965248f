"""Chooses the experts whose absence would change a layer's output most.

Load is a poor guide: an expert that only ends sentences takes few tokens, and cannot be spared.
"""

import math
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from fairseq_moe.moe import Hints, MoELayer, Router

SAMPLED_TOKENS = 4096


class TokenSample:
    """A seeded, uniform sample of a layer's inputs, with the router's logits for them.

    It holds whole sentences, since under `expert_choice` their tokens compete.
    """

    def __init__(self) -> None:
        self._random = torch.Generator().manual_seed(0)
        self._columns: list[Tensor] = []

    def add(self, tokens: Tensor, logits: Tensor, sentences: Tensor) -> None:
        """(T, D), (T, E), and each token's sentence (T), counted from 0."""
        draws = torch.rand(int(sentences.max()) + 1, generator=self._random, dtype=torch.float64)
        columns = [draws[sentences], tokens, logits]
        if self._columns:
            columns = [torch.cat(pair) for pair in zip(self._columns, columns, strict=True)]
        ordered, order = columns[0].sort(stable=True)
        kept = order[ordered <= ordered[:SAMPLED_TOKENS][-1]]
        self._columns = [column[kept] for column in columns]

    @torch.no_grad()
    def best_experts(self, layer: MoELayer, keep: int, rescaled: bool = False) -> Tensor:
        """Drops one at a time, as two experts may each be spare only while the other stays.

        `rescaled` says that the pruned layer will be given back the whole layer's scores.
        """
        draws, tokens, logits = self._columns
        hints = Hints(sentences=draws.unique_consecutive(return_inverse=True)[1])
        count, whole_router = layer.config.expert_count, layer.router
        outputs = layer.experts(tokens.repeat(count, 1), [len(tokens)] * count).unflatten(
            0, (count, -1)
        )
        rows = torch.arange(len(tokens))[:, None]

        @cache
        def router_among(size: int) -> Router:
            config = replace(layer.config, expert_count=size)
            return type(whole_router)(tokens.size(1), config).eval()

        def output(kept: list[int], places: list[int]) -> Tensor:
            """The router has `places`, which fill whole groups, but chooses only among `kept`."""
            router = router_among(len(places))
            absent = torch.tensor([0 if expert in kept else -math.inf for expert in places])
            bias = whole_router.balance.bias
            router.balance.bias = absent if bias is None else bias[places] + absent
            present = logits[:, places] + absent
            scores = router.scores(logits)[:, places] if rescaled else router.scores(present)
            choices, _, weights = router.decide(scores, hints)
            chosen = torch.tensor([*places, 0])[choices]  # "No expert" has no weight.
            return (outputs[chosen, rows] * weights[..., None]).sum(1)

        def error(kept: list[int], places: list[int]) -> float:
            return (output(kept, places if len(kept) % groups else kept) - whole).norm().item()

        kept, groups = list(range(count)), layer.config.expert_groups
        whole = output(kept, kept)
        while len(kept) > keep:
            places = kept
            for group in torch.tensor(places).view(groups, -1).tolist():  # Each loses one.
                candidates = [[expert for expert in kept if expert != dropped] for dropped in group]
                kept = min(candidates, key=partial(error, places=places))
        return torch.tensor(kept)
