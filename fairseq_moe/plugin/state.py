"""Brings a state dict, ours or stock fairseq's, into the shape that a model expects."""

import re
from argparse import Namespace
from typing import Any

from fairseq.checkpoint_utils import prune_state_dict
from torch import Tensor

from fairseq_moe.errors import SettingError
from fairseq_moe.settings import SIDES

# fairseq 0.12.2 saves a second, unused copy of these weights in each encoder layer.
STOCK_DUPLICATE = re.compile(r"encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)")


def adapt_state(model: Any, state: dict[str, Tensor]) -> None:
    for key in list(filter(STOCK_DUPLICATE.search, state)):
        del state[key]
    # Only some fairseq versions save this marker, and it holds no information.
    state.update(
        (name, marker) for name, marker in model.named_buffers() if name.endswith("._float_tensor")
    )
    if model.decoder.share_input_output_embed and "decoder.embed_tokens.weight" in state:
        state.setdefault("decoder.output_projection.weight", state["decoder.embed_tokens.weight"])
    _prune_layers(model, state)
    for name in model.moe_layer_names:
        if f"{name}.fc1.weight" in state:
            raise SettingError(
                f"the checkpoint's {name} is dense, but the model has experts there; "
                "give --moe-freq the checkpoint's value, which is 0 for a dense model."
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
