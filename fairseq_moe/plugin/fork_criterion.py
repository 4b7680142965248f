"""The criterion of Meta's fork, which is refused with advice."""

from argparse import ArgumentParser
from typing import Any

from fairseq.criterions import FairseqCriterion, register_criterion

from fairseq_moe.errors import SettingError


@register_criterion("moe_cross_entropy")
class ForkCrossEntropy(FairseqCriterion):
    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        cls.build_criterion(None, None)

    @classmethod
    def build_criterion(cls, cfg: Any, task: Any) -> None:
        raise SettingError(
            "--criterion moe_cross_entropy of Meta's fork is not supported; "
            "use moe_label_smoothed_cross_entropy, which does not smooth by default."
        )
