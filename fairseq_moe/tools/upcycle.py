"""`fairseq-moe upcycle`."""

import sys
from pathlib import Path
from typing import Any

import torch

from fairseq_moe.checkpoints.edits import upcycle_layer
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.plugin.flags import ExpertPlan
from fairseq_moe.text.languages import Tags
from fairseq_moe.tools.configuration import as_moe_checkpoint, complete_settings, stock_settings
from fairseq_moe.tools.inspection import complete_card
from fairseq_moe.tools.output import data_files, new_output


def upcycle(
    checkpoint: Path,
    output: Path,
    force: bool = False,
    data: Path | None = None,
    **moe_settings: Any,
) -> None:
    """Make each expert a copy of the dense network. Settings are like `moe_expert_count=8`."""
    with (
        new_output(output, force, checkpoint, *data_files(data)) as draft,
        torch.random.fork_rng([]),
    ):
        torch.manual_seed(1)
        dense = Checkpoint.read(checkpoint)
        if any(".moe_layer." in key for key in dense.weights):
            raise InputError(f"{checkpoint} has experts already; give a dense checkpoint.")
        complete_card(dense, data)
        dense = as_moe_checkpoint(dense, stock_settings(dense) | {"moe_freq": 0}, checkpoint)
        settings = stock_settings(dense) | moe_settings
        plan = ExpertPlan.from_args(complete_settings(settings))
        _require_usable(plan, dense.card.languages.tags)
        for side, layers in plan.layers.items():
            for index, moe in enumerate(layers):
                if moe:
                    upcycle_layer(dense.weights, f"{side}.layers.{index}", moe)
        dense.card = dense.card.edited(f"upcycled with {sorted(moe_settings.items())}")
        as_moe_checkpoint(dense, settings, checkpoint).write(draft)
    if plan.moe.router == "expert_choice" or (plan.moe.top_k == 1 and plan.moe.router != "hash"):
        print(
            "note: with this routing a token's weights do not sum to 1, so the model will translate "
            "differently from the dense one until it has trained.",
            file=sys.stderr,
        )


def _require_usable(plan: ExpertPlan, tags: Tags | None) -> None:
    inapplicable = {
        "--moe-expert-ffn-dim": plan.flags.moe_expert_ffn_dim,
        "--moe-expert-parallel-size": plan.moe.expert_parallel_size > 1,
        "--moe-precision": plan.flags.moe_precision,
        "--moe-kernel": plan.moe.kernel != "auto",
    }
    for name in filter(inapplicable.get, inapplicable):
        raise SettingError(f"{name} does not apply here; drop it.")
    if plan.moe.route_by == "language" and not (tags and tags.name_the_target):
        raise SettingError(
            "--moe-route-by language needs a model that was trained with a tag for the target "
            "language; drop it."
        )
