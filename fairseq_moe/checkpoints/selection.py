"""Chooses the experts whose absence would change a layer's output most.

Load is a poor guide: an expert that only ends sentences takes few tokens, and cannot be spared.
"""

import torch
from torch import Tensor

from fairseq_moe.moe import MoELayer

SAMPLED_TOKENS = 4096


class TokenSample:
    """A seeded, uniform sample of a layer's inputs, with the router's logits for them."""

    def __init__(self) -> None:
        self._random = torch.Generator().manual_seed(0)
        self._columns: list[Tensor] = []

    def add(self, tokens: Tensor, logits: Tensor) -> None:
        columns = [torch.rand(len(tokens), generator=self._random), tokens, logits]
        if self._columns:
            columns = [torch.cat(pair) for pair in zip(self._columns, columns, strict=True)]
        kept = columns[0].argsort()[:SAMPLED_TOKENS]
        self._columns = [column[kept] for column in columns]

    @torch.no_grad()
    def best_experts(self, layer: MoELayer, keep: int) -> Tensor:
        """Drops one at a time, as two experts may each be spare only while the other stays."""
        _, tokens, logits = self._columns
        count, top_k = layer.config.expert_count, layer.config.top_k
        outputs = layer.experts(tokens.repeat(count, 1), [len(tokens)] * count).unflatten(
            0, (count, -1)
        )
        scores, bias = layer.router.scores(logits), layer.router.balance.bias
        preference = scores if bias is None else scores + bias
        rows = torch.arange(len(tokens))[:, None]

        def output(experts: list[int]) -> Tensor:
            choices = torch.tensor(experts)[preference[:, experts].topk(top_k).indices]
            weights = scores.gather(1, choices)
            if top_k > 1:
                weights = weights / weights.sum(1, keepdim=True)
            return (outputs[choices, rows] * weights[..., None]).sum(1)

        kept = list(range(count))
        whole = output(kept)
        while len(kept) > keep:
            candidates = [[expert for expert in kept if expert != dropped] for dropped in kept]
            kept = min(candidates, key=lambda experts: (output(experts) - whole).norm().item())
        return torch.tensor(kept)
