"""The steps that every router shares, from logits to a `Routing` record."""

import math
from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_moe.kernels.dtypes import no_autocast
from fairseq_moe.kernels.normalise import normalised
from fairseq_moe.moe.balance_state import BalanceState
from fairseq_moe.moe.capacity import drop_choices
from fairseq_moe.moe.config import ROUTERS, MoEConfig
from fairseq_moe.moe.record import Hints, Routing

RouterClass = TypeVar("RouterClass", bound="type[Router]")

# Settings that presume that each token picks its experts by their scores.
TOKEN_CHOICE = (
    "route_by",
    "bias_update_rate",
    "second_expert_policy",
    "balance_loss",
    "balance_scope",
    "expert_groups",
)


def linear_weight(rows: int, columns: int) -> nn.Parameter:
    """Initialised like the weight of `nn.Linear`."""
    return nn.Parameter(torch.empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5))


def register_router(name: str) -> Callable[[RouterClass], RouterClass]:
    """Makes a `Router` subclass a choice of `--moe-router`."""

    def register(router: RouterClass) -> RouterClass:
        if ROUTERS.setdefault(name, router) is not router:
            raise ValueError(f"a router named {name} exists already")
        return router

    return register


class Router(nn.Module):
    """A subclass defines `logits`, and may replace `scores`, `preferences` and `choose`.

    The rest of the package knows a router by these attributes, and never by its name.
    """

    refuses: ClassVar[tuple[str, ...]] = ()
    """The `MoEConfig` fields that it cannot honour."""
    reads_whole_sentence: ClassVar[bool] = False
    """If so, it would read the future in a decoder."""
    reads_one_token: ClassVar[bool] = False
    """Whether each token gets K experts whatever the others are, so that padding can be among them.

    It is not inherited: each subclass must say so itself.
    """
    learns: ClassVar[bool] = True
    scores_sum_to_one: ClassVar[bool] = True
    prunable: ClassVar[bool] = False
    """Whether its only parameter with a row for each expert is `weight`."""
    evaluates_as: ClassVar[str | None] = None
    """A router from which it differs in training alone."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.reads_one_token = vars(cls).get("reads_one_token", False)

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

    def preferences(self, scores: Tensor) -> Tensor:
        """(T, E) -> what the experts are chosen by."""
        return scores if self.balance.bias is None else scores + self.balance.bias

    def within_best_groups(self, preferences: Tensor) -> Tensor:
        """(T, E) -> the same, with -inf for the experts outside a token's best groups."""
        groups, top_groups = self.config.expert_groups, self.config.top_groups
        if groups == top_groups:
            return preferences
        by_group = preferences.unflatten(1, (groups, -1))
        # A group is worth its share of the K choices.
        worth = by_group.topk(math.ceil(self.config.top_k / top_groups)).values.sum(-1)
        penalty = torch.full_like(worth, -math.inf).scatter_(1, worth.topk(top_groups).indices, 0)
        return (by_group + penalty[..., None]).flatten(1)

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
        is_softmax = type(self).scores is Router.scores
        probabilities = scores if is_softmax else normalised(scores)
        return Routing(
            logits,
            probabilities,
            choices,
            assignments,
            weights,
            self.balance.share,
            chance,
            padding=hints.padding,
        )

    def decide(self, scores: Tensor, hints: Hints) -> tuple[Tensor, Tensor, Tensor]:
        """(T, E) -> the `choices`, `assignments` and `weights` of a `Routing`."""
        choices = self.choose(self.within_best_groups(self.preferences(scores.detach())), hints)
        if hints.padding is None:
            weights = F.pad(scores, (0, 1)).gather(1, choices)  # "No expert" scores 0.
        else:  # The router `reads_one_token`, so each choice is an expert.
            weights = scores.gather(1, choices)
            choices = choices.masked_fill(hints.padding[:, None], self.config.expert_count)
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

        def rescaled(weights: Tensor) -> Tensor:
            # A lone weight stays: renormalised it would be 1, and teach the router nothing.
            return normalised(weights) if config.top_k > 1 else weights

        may_drop = config.capacity_factor or config.second_expert_policy == "random"
        if not (self.training and may_drop):
            return choices, rescaled(weights)
        confidence, early = weights[:, 0], config.normalize_gate_prob_before_dropping
        weights = rescaled(weights) if early else weights
        assignments = drop_choices(choices, weights, confidence, config)
        weights = weights.masked_fill(assignments != choices, 0)
        return assignments, weights if early else rescaled(weights)
