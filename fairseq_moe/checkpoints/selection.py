"""Chooses the experts whose absence would change a layer's output most.

Load is a poor guide: an expert that only ends sentences takes few tokens, and cannot be spared.
"""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from fairseq_moe.moe import Hints, MoELayer, Router

SAMPLED_TOKENS = 4096
KEPT_NUMBERS, FEWEST_EACH = 2**14, 128  # Of the experts' outputs for one token.
SHARE_AT_ONCE = 16  # A round drops one expert in so many, and at least one.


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
        columns = [draws[sentences.cpu()], tokens.cpu(), logits.cpu()]
        if self._columns:
            columns = [torch.cat(pair) for pair in zip(self._columns, columns, strict=True)]
        ordered, order = columns[0].sort(stable=True)
        kept = order[ordered <= ordered[:SAMPLED_TOKENS][-1]]
        self._columns = [column[kept] for column in columns]

    @torch.no_grad()
    def best_experts(self, layer: MoELayer, keep: int, rescaled: bool = False) -> Tensor:
        """Drops few at a time, as two experts may each be spare only while the other stays.

        `rescaled` says that the pruned layer will be given back the whole layer's scores.
        """
        draws, tokens, logits = self._columns
        hints = Hints(sentences=draws.unique_consecutive(return_inverse=True)[1])
        count, whole_router = layer.config.expert_count, layer.router
        outputs = _outputs(layer, tokens)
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
            router.balance.bias = absent if bias is None else bias.cpu()[places] + absent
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
            at_once = max(1, min(len(kept) // SHARE_AT_ONCE, len(kept) - keep) // groups)
            for group in torch.tensor(places).view(groups, -1).tolist():  # Each loses as many.
                errors = {e: error([other for other in kept if other != e], places) for e in group}
                dropped = sorted(group, key=errors.__getitem__)[:at_once]
                kept = [expert for expert in kept if expert not in dropped]
        return torch.tensor(kept)


def _outputs(layer: MoELayer, tokens: Tensor) -> Tensor:
    """(E, T, D). Many wide ones are projected at random, which keeps sums of their distances."""
    (count, width), experts = tokens.shape, layer.config.expert_count
    narrow, tokens = max(FEWEST_EACH, KEPT_NUMBERS // experts), tokens.to(layer.experts.fc1.bias)
    random = torch.Generator().manual_seed(0)
    projection = torch.randn(width, narrow, generator=random).to(tokens) if narrow < width else None
    outputs = torch.empty(experts, count, min(narrow, width))
    for expert in range(experts):
        output = layer.experts(tokens, [count * (other == expert) for other in range(experts)])
        outputs[expert] = output if projection is None else output @ projection
    return outputs
