"""Repairs of fairseq 0.12.2's own transformer."""

from typing import Any

from fairseq.models.ema.ema import EMA
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

from fairseq_moe.compat.patching import Function, around


@around(TransformerEncoderLayerBase, "__init__")
def _avoid_fused_encoder(init: Function, layer: Any, *rest: Any) -> None:
    """On torch 2, the fused post-norm encoder crashes on a padded batch."""
    init(layer, *rest)
    layer.can_use_fastpath = False


@around(EMA, "restore")
def _keep_final_layer_norms(restore: Function, ema: Any, state_dict: dict, *rest: Any) -> None:
    """An EMA step omits the `version` keys, and loading without them deletes the final norms."""
    versions = {key: value for key, value in ema.model.named_buffers() if key.endswith("version")}
    restore(ema, versions | state_dict, *rest)
