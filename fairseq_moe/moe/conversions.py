"""Refuses the conversions of torch that would give a wrong or an unchanged model without a word."""

from typing import Any

import torch
from torch import nn

from fairseq_moe.errors import SettingError


def refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise SettingError(
            "torch.jit.trace would freeze one batch's routing and padding; use torch.compile."
        )


class Unquantisable(nn.Module):
    """torch's quantisation starts by giving each module a `qconfig`."""

    @property
    def qconfig(self) -> Any:
        raise AttributeError("qconfig")

    @qconfig.setter
    def qconfig(self, _: Any) -> None:
        raise SettingError(
            "torch's quantisation cannot reach these weights; "
            "load the model with moe_precision='int8'."
        )
