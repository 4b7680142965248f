"""Turns a model that will not train again into its decoding precision and weight layout."""

from typing import Any

import torch
from torch import nn

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels.frozen import Int8Weights, PackedWeights, is_large
from fairseq_moe.moe.experts import GroupedLinear
from fairseq_moe.plugin.transformer.basics import Linear


def freeze(model: Any, cfg: Any) -> None:
    precision = model.plan.flags.moe_precision
    # The hub passes the training run's settings, whose --bf16 is no request about decoding.
    from_command_line = getattr(cfg.get("model"), "moe_freq", None) is None
    if (
        precision
        and from_command_line
        and (cfg.common.fp16 or (cfg.common.bf16 and precision != "bf16"))
    ):
        raise SettingError(f"moe_precision {precision} contradicts --fp16 or --bf16; drop one.")
    if from_command_line and cfg.common.fp16 and cfg.common.bf16:
        raise SettingError("--fp16 contradicts --bf16; drop one.")
    if precision == "int8":
        model.register_state_dict_pre_hook(_refuse_to_save)
    if precision == "bf16" or (from_command_line and cfg.common.bf16):
        model.to(torch.bfloat16)

    for module in model.modules():
        if isinstance(module, GroupedLinear | Linear) and module.frozen is None:
            if precision == "int8" and (
                isinstance(module, GroupedLinear) or is_large(module.weight)
            ):
                Int8Weights.suits(module.weight)
                module.frozen = Int8Weights(module.weight)
                module.weight = nn.Parameter(module.weight.new_empty(0, *module.weight.shape[1:]))
            elif is_large(module.weight):
                module.frozen = PackedWeights()


def refuse_decoding_precision(model: Any) -> None:
    if model.plan.flags.moe_precision:
        raise SettingError("--moe-precision is for translating; to train or validate, drop it.")


def _refuse_to_save(*_: Any) -> None:
    raise SettingError("a model with moe_precision int8 has no state dict; load it without that.")
