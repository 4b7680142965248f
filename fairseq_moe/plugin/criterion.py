"""`--criterion moe_label_smoothed_cross_entropy`."""

from dataclasses import dataclass, fields
from functools import partial
from itertools import groupby
from typing import Any

import torch
from fairseq import metrics
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)
from torch import Tensor, nn

from fairseq_moe.kernels.vocabulary_loss import VocabularyLoss, bias_as_column, vocabulary_loss
from fairseq_moe.moe import Routing
from fairseq_moe.moe.losses import balance_loss, budget_loss, z_loss
from fairseq_moe.plugin.model import has_experts
from fairseq_moe.plugin.statistics import log_statistics, routing_statistics
from fairseq_moe.settings import check_limits, setting
from fairseq_moe.transformer.layout import Layout
from fairseq_moe.transformer.stack import StackOutput

NAME = "moe_label_smoothed_cross_entropy"
CONSISTENCY = "moe_consistency"
AVERAGED_OVER_PASSES = {"loss", "nll_loss", "n_correct", "total", CONSISTENCY}


@dataclass
class MoECriterionConfig(LabelSmoothedCrossEntropyCriterionConfig):
    moe_gate_loss_wt: float = setting(0.01, "weight of the load-balancing loss", minimum=0)
    moe_gate_loss_combine_method: str = setting(
        "average", "average or sum the losses of the MoE layers", choices=("average", "sum")
    )
    moe_z_loss_wt: float = setting(0.0, "weight of the router z-loss", minimum=0)
    cmr_gate_loss_wt: float = setting(0.0, "weight of CMR's budget loss", minimum=0)
    cmr_gate_loss_p: float = setting(1.0, "the mean gate that the budget loss asks for", minimum=0)
    moe_consistency_wt: float = setting(
        0.0, "weight of the symmetric KL between two noisy passes", minimum=0
    )


@register_criterion(NAME, dataclass=MoECriterionConfig)
class MoECriterion(LabelSmoothedCrossEntropyCriterion):
    """fairseq's label-smoothed cross-entropy, plus the auxiliary losses of each MoE layer."""

    def __init__(self, cfg: MoECriterionConfig, task: Any) -> None:
        super().__init__(
            task, cfg.sentence_avg, cfg.label_smoothing, cfg.ignore_prefix_size, cfg.report_accuracy
        )
        values = {
            declared.name: getattr(cfg, declared.name) for declared in fields(MoECriterionConfig)
        }
        self.settings = MoECriterionConfig(**values)
        check_limits(self.settings)

    def forward(
        self, model: Any, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        if not reduce:
            raise ValueError("the balancing loss is a sum over the batch, so reduce must be true")
        model.refuse_decoding_precision()
        if not (model.training and self.settings.moe_consistency_wt):
            return self._loss(model, sample, 0.0)

        # Two copies in one batch draw their own noise, and take no more operations than one.
        loss, sample_size, log = self._loss(model, _twice(sample), self.settings.moe_consistency_wt)
        log |= {key: log[key] / 2 for key in AVERAGED_OVER_PASSES & log.keys()}
        log |= {key: log[key] // 2 for key in ("ntokens", "nsentences", "sample_size")}
        return loss / 2, sample_size // 2, log

    def _loss(
        self, model: Any, sample: dict[str, Any], consistency: float
    ) -> tuple[Tensor, int, dict[str, Any]]:
        target, score = sample["target"], partial(self._score, sample, consistency)
        scored, extra = model(**sample["net_input"], score=score, allow_padding=True)
        sample_size = len(target) if self.sentence_avg else sample["ntokens"]
        log = {
            "loss": scored.loss.detach(),
            "nll_loss": scored.nll_loss,
            "ntokens": sample["ntokens"],
            "nsentences": len(target),
            "sample_size": sample_size,
        }
        if consistency:  # The logged loss stays the cross-entropy.
            log["loss"] = log["loss"] - consistency * scored.divergence
            log[CONSISTENCY] = scored.divergence
        if self.report_accuracy:
            log |= {"n_correct": scored.correct, "total": self._counted(target).sum()}

        if not has_experts(model):
            return scored.loss, sample_size, log

        # The layers of one side are stacked, so that the operations do not grow with their number.
        by_side = groupby(extra["routings"].items(), lambda item: item[0].partition(".")[0])
        routings = [Routing.stacked([routing for _, routing in layers]) for _, layers in by_side]
        zero = scored.loss.new_zeros(())
        gate, z = (sum(map(loss, routings), zero) for loss in (balance_loss, z_loss))
        log |= routing_statistics(model, list(extra["routings"]), routings, gate, z)

        # Sums over tokens, like the cross-entropy, so that fairseq normalises all three alike.
        settings, loss = self.settings, scored.loss
        averaged = settings.moe_gate_loss_combine_method == "average"
        layers = max(len(extra["routings"]), 1) if averaged else 1
        if settings.moe_gate_loss_wt and model.config.moe.balance_loss != "none":
            loss = loss.add(gate, alpha=settings.moe_gate_loss_wt / layers)
        if settings.moe_z_loss_wt:
            loss = loss.add(z, alpha=settings.moe_z_loss_wt / layers)
        if settings.cmr_gate_loss_wt and routings:
            budget = budget_loss(routings, settings.cmr_gate_loss_p)
            loss = loss + settings.cmr_gate_loss_wt * sample["ntokens"] * budget
        return loss, sample_size, log

    def _score(
        self, sample: dict[str, Any], consistency: float, output: StackOutput, layer: nn.Linear
    ) -> VocabularyLoss:
        target, layout, ignored = sample["target"], output.layout, None
        rows = _partners_together(layout, target.device) if consistency else slice(None)
        # Each row predicts a word, unless it is padding, or a prefix or the dataset exempts it.
        if self.ignore_prefix_size or len(output.x) != sample["ntokens"]:
            ignored = layout.pack(~self._counted(target))[rows]
        operands = bias_as_column(output.x[rows], layer.weight, layer.bias)
        words = layout.pack(target)[rows]
        return vocabulary_loss(
            *operands, words, self.eps, self.report_accuracy, ignored, consistency
        )

    def _counted(self, target: Tensor) -> Tensor:
        counted = target != self.padding_idx
        if self.ignore_prefix_size:
            counted[:, : self.ignore_prefix_size] = False
        return counted

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        super().reduce_metrics(logging_outputs)
        log_statistics(logging_outputs)
        if logs := [log for log in logging_outputs if CONSISTENCY in log]:
            total, tokens = (sum(log[key] for log in logs) for key in (CONSISTENCY, "ntokens"))
            metrics.log_scalar(CONSISTENCY, total / tokens, tokens, priority=30, round=3)


def _twice(sample: dict[str, Any]) -> dict[str, Any]:
    """Each sentence is followed by its copy, so that a full expert drops tokens of both alike."""

    def doubled(value: Any) -> Any:
        return torch.stack((value, value), 1).flatten(0, 1) if torch.is_tensor(value) else value

    return {
        "net_input": {name: doubled(value) for name, value in sample["net_input"].items()},
        "target": doubled(sample["target"]),
        "ntokens": 2 * sample["ntokens"],
    }


def _partners_together(layout: Layout, device: torch.device) -> Tensor:
    """An order of the rows of a batch from `_twice`, in which each token is followed by its copy."""
    originals_first = (layout.sentence_of_token(device) % 2).argsort(stable=True)
    return originals_first.view(2, -1).T.flatten()
