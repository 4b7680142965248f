"""`fairseq-moe upcycle`."""

import sys
from pathlib import Path
from typing import Any

import torch

from fairseq_moe.checkpoints.edits import upcycle_layer
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.loading import config_of
from fairseq_moe.errors import InputError, SettingError, flag
from fairseq_moe.moe import MoELayer
from fairseq_moe.text.languages import Tags
from fairseq_moe.tools.inputs import inputs_of
from fairseq_moe.tools.inspection import complete_card
from fairseq_moe.tools.model_settings import (
    as_moe_checkpoint,
    complete_flags,
    require_weights_for,
    stock_flags,
)
from fairseq_moe.tools.output import new_output
from fairseq_moe.transformer.activations import build_activation

# With their defaults. They would change a width, or belong to one run.
INAPPLICABLE = {
    "moe_expert_ffn_dim": None,
    "moe_expert_parallel_size": 1,
    "moe_precision": None,
    "moe_kernel": "auto",
    "moe_compile": False,
    "moe_train_only": None,
}


def upcycle(
    checkpoint: Path,
    output: Path,
    force: bool = False,
    data: Path | None = None,
    **moe_settings: Any,
) -> None:
    """Make each expert a copy of the dense network. Settings are like `moe_expert_count=8`."""
    with (
        new_output(output, force, *inputs_of([checkpoint], data)) as draft,
        torch.random.fork_rng([]),
    ):
        torch.manual_seed(1)
        dense = Checkpoint.read(checkpoint)
        if any(".moe_layer." in key for key in dense.weights):
            raise InputError(f"{checkpoint} has experts already; give a dense checkpoint.")
        complete_card(dense, data)
        _require_usable(moe_settings, dense.card.languages.tags)
        require_weights_for(dense, stock_flags(dense) | {"moe_freq": 0}, checkpoint)
        flags = stock_flags(dense) | moe_settings
        config = config_of(dense, complete_flags(dense, flags), checkpoint)
        moe, activation = config.moe, build_activation(config.activation, 0)
        for side, stack in config.stacks.items():
            for index in stack.moe_layers:
                layer = MoELayer(stack.model_dim, stack.hidden_dim, moe, activation)
                upcycle_layer(dense.weights, f"{side}.layers.{index}", layer)
        dense.card = dense.card.edited(f"upcycled with {sorted(moe_settings.items())}")
        as_moe_checkpoint(dense, flags, checkpoint).write(draft)
    router = moe.router_class
    if router.reads_whole_sentence or (moe.top_k == 1 and router.learns):
        print(
            "note: with this routing a token's weights do not sum to 1, so the model will translate "
            "differently from the dense one until it has trained.",
            file=sys.stderr,
        )


def _require_usable(flags: dict[str, Any], tags: Tags | None) -> None:
    for name, default in INAPPLICABLE.items():
        if flags.get(name, default) != default:
            raise SettingError(f"{flag(name)} does not apply here; drop it.")
    if flags.get("moe_route_by") == "language" and not (tags and tags.name_the_target):
        raise SettingError(
            "--moe-route-by language needs a model that was trained with a tag for the target "
            "language; drop it."
        )
