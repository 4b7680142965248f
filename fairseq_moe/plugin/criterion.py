"""`--criterion moe_label_smoothed_cross_entropy`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)
from torch import Tensor

from fairseq_moe.errors import SettingError, require_at_least, require_choice
from fairseq_moe.kernels.vocabulary_loss import VocabularyLoss, vocabulary_loss
from fairseq_moe.moe import balance_loss, z_loss
from fairseq_moe.moe.config import setting
from fairseq_moe.plugin.statistics import log_statistics, routing_statistics
from fairseq_moe.plugin.transformer.layout import Layout

NAME = "moe_label_smoothed_cross_entropy"


@dataclass
class MoECriterionConfig(LabelSmoothedCrossEntropyCriterionConfig):
    moe_gate_loss_wt: float = setting(0.01, "weight of the load-balancing loss")
    moe_gate_loss_combine_method: str = setting(
        "average", "average or sum the auxiliary losses of the MoE layers"
    )
    moe_z_loss_wt: float = setting(0.0, "weight of the router z-loss")


@register_criterion(NAME, dataclass=MoECriterionConfig)
class MoECriterion(LabelSmoothedCrossEntropyCriterion):
    """fairseq's label-smoothed cross-entropy, plus the auxiliary losses of each MoE layer."""

    def __init__(self, cfg: MoECriterionConfig, task: Any) -> None:
        super().__init__(
            task, cfg.sentence_avg, cfg.label_smoothing, cfg.ignore_prefix_size, cfg.report_accuracy
        )
        require_at_least("moe_gate_loss_wt", cfg.moe_gate_loss_wt, 0)
        require_at_least("moe_z_loss_wt", cfg.moe_z_loss_wt, 0)
        method = cfg.moe_gate_loss_combine_method
        require_choice("moe_gate_loss_combine_method", method, ("average", "sum"))
        self.gate_loss_weight = cfg.moe_gate_loss_wt
        self.z_loss_weight = cfg.moe_z_loss_wt
        self.average_layers = method == "average"

    def forward(
        self, model: Any, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        if not reduce:
            raise ValueError("the balancing loss is a sum over the batch, so reduce must be true")
        if model.plan.flags.moe_precision:
            raise SettingError("--moe-precision is for translating; to train or validate, drop it.")
        target = sample["target"]
        scored, extra = model(**sample["net_input"], score=partial(self._score, target))
        sample_size = len(target) if self.sentence_avg else sample["ntokens"]
        log = {
            "loss": scored.loss.detach(),
            "nll_loss": scored.nll_loss,
            "ntokens": sample["ntokens"],
            "nsentences": len(target),
            "sample_size": sample_size,
        }
        if self.report_accuracy:
            log |= {"n_correct": scored.correct, "total": scored.total}

        routings = extra["routings"]
        zero = scored.loss.new_zeros(())
        gate = sum(map(balance_loss, routings.values()), zero)
        z = sum(map(z_loss, routings.values()), zero)
        if model.moe_layer_names:
            log |= routing_statistics(model, routings, gate, z)

        # Sums over tokens, like the cross-entropy, so that fairseq normalises all three alike.
        auxiliary = zero
        if self.gate_loss_weight and model.plan.moe.balance_loss != "none":
            auxiliary = auxiliary + self.gate_loss_weight * gate
        if self.z_loss_weight:
            auxiliary = auxiliary + self.z_loss_weight * z
        layers = max(len(routings), 1) if self.average_layers else 1
        return scored.loss + auxiliary / layers, sample_size, log

    def _score(self, target: Tensor, features: Tensor, weight: Tensor) -> VocabularyLoss:
        counted = target != self.padding_idx
        counted[:, : self.ignore_prefix_size] = False
        pack = Layout.of(~counted).pack
        return vocabulary_loss(pack(features), weight, pack(target), self.eps, self.report_accuracy)

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        super().reduce_metrics(logging_outputs)
        log_statistics(logging_outputs)
