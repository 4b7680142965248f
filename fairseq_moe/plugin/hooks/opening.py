"""Has a checkpoint of ours open on any machine, from what it holds itself."""

from typing import Any

from fairseq import checkpoint_utils

from fairseq_moe.checkpoints.data_paths import FILE_FLAGS
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.migrations import State, card_of, describe_ours, settings_of
from fairseq_moe.compat.patching import Function, around
from fairseq_moe.compat.safe_loading import editing
from fairseq_moe.plugin.config import task_flags
from fairseq_moe.plugin.config.families import family_of
from fairseq_moe.plugin.config.inheritance import change, saved_flags


@around(checkpoint_utils, "load_model_ensemble_and_task")
def _stand_alone(
    load: Function, filenames: list[str], arg_overrides: dict | None, task: Any, *rest: Any
) -> Any:
    overrides = dict(arg_overrides or {})

    def complete(state: State) -> None:
        if not describe_ours(settings_of(state, "model")):
            return
        checkpoint = Checkpoint(state["model"], state["cfg"], card_of(state))
        _override_the_model(checkpoint, overrides)
        if task is None:
            _complete_the_task(checkpoint, overrides)

    with editing(complete):
        return load(filenames, overrides if arg_overrides is not None else None, task, *rest)


def _override_the_model(checkpoint: Checkpoint, overrides: dict[str, Any]) -> None:
    """fairseq ignores a misspelt override, and any that a recipe's checkpoint does not hold."""
    model, family = checkpoint.settings(), family_of(checkpoint)
    ours = [key for key in overrides if "moe" in key.split("_")]
    family.refuse_unknown(ours, [*model, *checkpoint.settings("criterion")])
    said = {key: overrides[key] for key in family.keys & set(overrides)}
    model |= change(saved_flags(model, family), said, family, "the checkpoint")
    model["moe_top1_expert"] = said.get("moe_top1_expert", False)
    # The file of initial embeddings has done its work, and may be gone.
    model |= {key: None for key in model if key.endswith("_embed_path")}


def _complete_the_task(checkpoint: Checkpoint, overrides: dict[str, Any]) -> None:
    """It may change `overrides`, which fairseq applies next."""
    task = checkpoint.settings("task")
    # Saved paths count as unsaid, since the files may have moved.
    unsaid = {name: None for name in FILE_FLAGS if task.get(name)}
    if "lang_pairs" in task and not checkpoint.card.languages.pairs:  # So does a made-up pair.
        unsaid["lang_pairs"] = None
    flags = task | unsaid | {key: value for key, value in overrides.items() if key != "_name"}
    changes = task_flags.for_decoding(flags, checkpoint, needs_pair=False)
    changes |= task_flags.for_own_dictionaries(flags | changes, checkpoint.card)
    task |= unsaid | changes
    overrides |= {key: value for key, value in changes.items() if key in overrides}
