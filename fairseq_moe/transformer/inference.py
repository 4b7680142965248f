"""Turns a model that will not train again into its decoding precision and weight layout."""

from typing import Any

import torch
from torch import nn

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels.decoding_weights import Int8Weights, PackedWeights, is_large
from fairseq_moe.moe.experts import GroupedLinear
from fairseq_moe.transformer.basics import Linear


def prepare_for_decoding(model: nn.Module, precision: str | None) -> None:
    """`precision` is "bf16", "int8", or None for the model's own."""
    if precision == "int8":
        model.register_state_dict_pre_hook(_refuse_to_save)
    elif precision == "bf16":
        model.to(torch.bfloat16)

    for module in model.modules():
        if not isinstance(module, GroupedLinear | Linear) or module.for_decoding is not None:
            continue
        if precision == "int8" and (isinstance(module, GroupedLinear) or is_large(module.weight)):
            Int8Weights.suits(module.weight)
            module.for_decoding = Int8Weights(module.weight)
            module.weight = nn.Parameter(module.weight.new_empty(0, *module.weight.shape[1:]))
        elif is_large(module.weight):
            module.for_decoding = PackedWeights()


def _refuse_to_save(*_: Any) -> None:
    raise SettingError("a model with moe_precision int8 has no state dict; load it without that.")
