"""Counts how a layer's experts are used."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from fairseq_moe.moe.losses import entropy
from fairseq_moe.moe.record import Routing, count_by_expert
from fairseq_moe.text.dictionaries import MARKER

TOKENS_SHOWN, MARKS_SHOWN = 8, 3


def _is_word(token: str) -> bool:
    return any(map(str.isalnum, token)) and not MARKER.fullmatch(token)


class LayerUsage:
    def __init__(self, expert_count: int, vocabulary: Sequence[str]) -> None:
        self.vocabulary = vocabulary
        self.token_count, self.entropy = 0, 0.0
        self.load_by_language: dict[str, Tensor] = defaultdict(
            lambda: torch.zeros(expert_count, dtype=torch.int64)
        )
        self.visits: Counter[tuple[int, int]] = Counter()
        """By expert and token id."""

    def add(self, language: str, ids: Tensor, routing: Routing) -> None:
        taken = routing.choices < routing.expert_count
        experts = routing.choices[taken]
        self.token_count += len(ids)
        self.entropy += entropy(routing).item()
        self.load_by_language[language] += count_by_expert(experts, routing.expert_count).cpu()
        self.visits.update(zip(experts.tolist(), ids[taken.nonzero()[:, 0]].tolist(), strict=True))

    def summary(self) -> dict[str, Any]:
        load = torch.stack(list(self.load_by_language.values())).sum(0).tolist()
        ranked = self._ranked_tokens(load)
        return {
            "tokens": self.token_count,
            "entropy": self.entropy / self.token_count,
            "max_load": max(load) * len(load) / sum(load),
            "load": load,
            "unused": [expert for expert, count in enumerate(load) if not count],
            "load_by_language": {
                name: counts.tolist() for name, counts in self.load_by_language.items()
            },
            "characteristic_tokens": [
                [*filter(_is_word, tokens)][:TOKENS_SHOWN] for tokens in ranked
            ],
            "characteristic_marks": [
                [*filterfalse(_is_word, tokens)][:MARKS_SHOWN] for tokens in ranked
            ],
        }

    def _ranked_tokens(self, load: list[int]) -> list[list[str]]:
        """First those that add most to the information that a token gives about its expert."""
        totals: Counter[int] = Counter()
        for (_, token), count in self.visits.items():
            totals[token] += count
        scores: list[dict[int, float]] = [{} for _ in load]
        choices = sum(load)
        for (expert, token), count in self.visits.items():
            if (lift := count * choices / (totals[token] * load[expert])) > 1:
                scores[expert][token] = count * math.log(lift)
        best = (sorted(score, key=score.__getitem__, reverse=True) for score in scores)
        return [[self.vocabulary[token] for token in tokens] for tokens in best]
