"""Turns a model that will not train again into its decoding precision and weight layout."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels.decoding_weights import (
    DecodingWeights,
    Int8Weights,
    PackedWeights,
    StoredWeights,
    is_large,
)
from fairseq_moe.moe.experts import GroupedLinear
from fairseq_moe.transformer.basics import Linear


def prepare_for_decoding(model: nn.Module, precision: str | None, compile: bool = False) -> None:
    """`precision` is "bf16", "int8", or None for the model's own."""
    if precision == "int8":
        model.register_state_dict_pre_hook(_refuse_to_save)
    elif precision == "bf16":
        model.to(torch.bfloat16)

    modules, converts = linear_maps(model), compile or precision == "int8"
    is_short_of_memory = any(isinstance(each.for_decoding, StoredWeights) for each in modules)
    for module in modules:
        if isinstance(module.for_decoding, StoredWeights) and converts:
            whole = module.for_decoding.stored[:].to(module.weight)
            module.weight, module.for_decoding = nn.Parameter(whole, requires_grad=False), None
        if module.for_decoding is not None:
            continue
        weight = module.weight
        is_worth_it = compile or isinstance(module, GroupedLinear) or is_large(weight)
        if precision == "int8" and is_worth_it:
            Int8Weights.suits(weight)
            hold_as(module, _panel_weights(weight) if compile else Int8Weights(weight))
        elif compile and weight.is_cpu:
            module.for_decoding = _panel_weights(None)
        elif is_large(weight) and not is_short_of_memory:
            module.for_decoding = PackedWeights()


def hold_as(module: GroupedLinear | Linear, form: DecodingWeights) -> None:
    """In place of its weights."""
    module.for_decoding = form
    module.weight = nn.Parameter(module.weight.new_empty(0, *module.weight.shape[1:]))


def linear_maps(model: nn.Module) -> list[GroupedLinear | Linear]:
    return [module for module in model.modules() if isinstance(module, GroupedLinear | Linear)]


def _panel_weights(to_quantise: Tensor | None) -> DecodingWeights:
    """Importing Numba takes time, which only those who ask should spend."""
    return import_module("fairseq_moe.kernels.native.products").PanelWeights(to_quantise)


def _refuse_to_save(*_: Any) -> None:
    raise SettingError("a model with moe_precision int8 has no state dict; load it without that.")
