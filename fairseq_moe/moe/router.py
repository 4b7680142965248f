"""The steps that every router shares, from logits to a `Routing` record."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_moe.kernels.precision import no_autocast
from fairseq_moe.moe.balance_state import BalanceState
from fairseq_moe.moe.capacity import drop_choices
from fairseq_moe.moe.config import ROUTERS, MoEConfig
from fairseq_moe.moe.routing import Hints, Routing

RouterClass = TypeVar("RouterClass", bound="type[Router]")


def register_router(name: str) -> Callable[[RouterClass], RouterClass]:
    """Makes a `Router` subclass a choice of `--moe-router`."""

    def register(router: RouterClass) -> RouterClass:
        if ROUTERS.setdefault(name, router) is not router:
            raise ValueError(f"a router named {name} exists already")
        return router

    return register


class Router(nn.Module):
    """A subclass defines `logits`, and may replace `scores` and `choose`."""

    refuses: ClassVar[tuple[str, ...]] = ()
    """The `MoEConfig` fields that it cannot honour."""
    reads_whole_sentence: ClassVar[bool] = False

    def __init__(self, model_dim: int, config: MoEConfig) -> None:
        super().__init__()
        self.config = config
        self.balance = BalanceState(config)

    def logits(self, tokens: Tensor) -> Tensor:
        """(T, D) -> (T, E), both fp32. Parameters may be half-precision, so call `.float()`."""
        raise NotImplementedError

    def scores(self, logits: Tensor) -> Tensor:
        """(T, E) -> the experts' weights before they are renormalised."""
        return logits.softmax(-1)

    def choose(self, scores: Tensor, hints: Hints) -> Tensor:
        """(T, E) -> (T, K) experts, best first. E stands for no expert."""
        choices = scores.topk(self.config.top_k).indices
        if self.training and self.config.second_expert_policy == "sampling":
            # The winner of a race of exponential clocks is a draw in proportion to the scores.
            race = scores.clamp_min(0) / torch.empty_like(scores).exponential_()
            choices[:, 1] = race.scatter(1, choices[:, :1], -1).argmax(1)
        return choices

    def forward(self, tokens: Tensor, hints: Hints | None = None) -> Routing:
        """(T, D) -> the decision for those tokens."""
        config, hints = self.config, hints or Hints()
        with no_autocast(tokens.device):
            logits, noisy = self._clean_and_noisy_logits(tokens, hints)
            scores = self.scores(noisy)
            choices, assignments, weights = self.decide(scores, hints)

        chance = None
        if config.balance_loss == "load_importance":
            threshold = F.pad(noisy, (0, 1), value=torch.inf).gather(1, choices).amin(1, True)
            chance = torch.special.ndtr((logits - threshold) / config.noise_deviation)
            scores = self.scores(logits)
        probabilities = scores / scores.sum(-1, keepdim=True).clamp_min(1e-20)
        return Routing(
            logits, probabilities, choices, assignments, weights, self.balance.share, chance
        )

    def decide(self, scores: Tensor, hints: Hints) -> tuple[Tensor, Tensor, Tensor]:
        """(T, E) -> the `choices`, `assignments` and `weights` of a `Routing`."""
        bias = self.balance.bias
        choices = self.choose(scores.detach() if bias is None else scores.detach() + bias, hints)
        weights = F.pad(scores, (0, 1)).gather(1, choices)  # "No expert" scores 0.
        return choices, *self._drop_and_normalise(choices, weights)

    def _clean_and_noisy_logits(self, tokens: Tensor, hints: Hints) -> tuple[Tensor, Tensor]:
        by_token = self.config.route_by == "token"
        logits = noisy = self.logits((tokens if by_token else hints.need("summaries")).float())
        if self.training and self.config.noise_deviation:
            noisy = logits + self.config.noise_deviation * torch.randn_like(logits)
        if by_token:
            return logits, noisy
        sentences = hints.need("sentences")
        return logits.index_select(0, sentences), noisy.index_select(0, sentences)

    def _drop_and_normalise(self, choices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config

        def normalised(weights: Tensor) -> Tensor:
            # A lone weight stays: renormalised it would be 1, and teach the router nothing.
            return (
                weights / weights.sum(-1, keepdim=True).clamp_min(1e-12)
                if config.top_k > 1
                else weights
            )

        if not (
            self.training and (config.capacity_factor or config.second_expert_policy == "random")
        ):
            return choices, normalised(weights)
        confidence = weights[:, 0]
        if config.normalize_gate_prob_before_dropping:
            weights = normalised(weights)
        assignments = drop_choices(choices, weights, confidence, config)
        weights = weights.masked_fill(assignments != choices, 0)
        return assignments, weights if config.normalize_gate_prob_before_dropping else normalised(
            weights
        )
