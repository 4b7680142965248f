"""Brings a state dict, ours or stock fairseq's, into the shape that a model expects."""

import re
from argparse import Namespace
from typing import Any

from fairseq.checkpoint_utils import prune_state_dict
from torch import Tensor

from fairseq_moe.checkpoints.migrations import MARKER
from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.settings import SIDES

# PyPI's fairseq saves a second, unused copy of these weights in each encoder layer.
STOCK_DUPLICATE = re.compile(r"encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)")


def adapt_state(model: Any, state: dict[str, Tensor]) -> None:
    for key in [key for key in state if STOCK_DUPLICATE.search(key) or key.endswith(MARKER)]:
        del state[key]
    if model.decoder.share_input_output_embed and "decoder.embed_tokens.weight" in state:
        state.setdefault("decoder.output_projection.weight", state["decoder.embed_tokens.weight"])
    _prune_layers(model, state)
    _require_vocabulary_sizes(model, state)
    for name, layer in zip(model.moe_layer_names, model.moe_layers(), strict=True):
        if f"{name}.fc1.weight" in state:
            raise SettingError(
                f"the checkpoint's {name} is dense, but the model has experts there; "
                "give --moe-freq the checkpoint's value, which is 0 for a dense model."
            )
        # A run may take up a way of balancing, or give up the shares, which steer only its loss.
        prefix, balance = f"{name}.moe_layer.router.balance.", layer.router.balance
        if balance.share is None:
            state.pop(f"{prefix}share", None)
        for key, start in balance.state_dict(prefix=prefix).items():
            state.setdefault(key, start)


def _require_vocabulary_sizes(model: Any, state: dict[str, Tensor]) -> None:
    """All that can be checked of a checkpoint that does not hold its dictionaries."""
    for side, name in zip(SIDES, ("source", "target"), strict=True):
        size = getattr(model, side).embed_tokens.num_embeddings
        saved = state.get(f"{side}.embed_tokens.weight")
        if saved is not None and len(saved) != size:
            raise InputError(
                f"the data's {name} dictionary has {size:,} entries, and the model's has "
                f"{len(saved):,}; use data that was binarised with the model's dictionary."
            )


def _prune_layers(model: Any, state: dict[str, Tensor]) -> None:
    """Apply `--*-layers-to-keep`, unless the state is that of the pruned model already."""
    keep = model.cfg.layers_to_keep
    if keep and any(
        f"{side}.layers.{len(keep[side])}.final_layer_norm.bias" in state for side in SIDES
    ):
        flags = {f"{side}_layers_to_keep": ",".join(map(str, keep[side])) for side in SIDES}
        pruned = prune_state_dict(state, Namespace(arch="moe_transformer", **flags))
        state.clear()
        state.update(pruned)
