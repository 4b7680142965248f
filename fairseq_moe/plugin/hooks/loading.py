"""Has a checkpoint of ours open on any machine, from what it holds itself."""

from typing import Any

from fairseq import checkpoint_utils

from fairseq_moe.checkpoints.migrations import State, card_of, is_ours, settings_of
from fairseq_moe.compat.loading import editing
from fairseq_moe.compat.patching import Function, around
from fairseq_moe.plugin import task_settings
from fairseq_moe.plugin.inheritance import require_same_meaning, saved_flags
from fairseq_moe.plugin.settings import OUR_KEYS, model_keys, refuse_unknown
from fairseq_moe.settings import SIDES


@around(checkpoint_utils, "load_model_ensemble_and_task")
def _stand_alone(
    load: Function, filenames: list[str], arg_overrides: dict | None, task: Any, *rest: Any
) -> Any:
    overrides = dict(arg_overrides or {})

    def complete(state: State) -> None:
        if not is_ours(state):
            return
        _override_the_model(state, overrides)
        if task is None:
            _complete_the_task(state, overrides)

    with editing(complete):
        return load(filenames, overrides if arg_overrides is not None else None, task, *rest)


def _override_the_model(state: State, overrides: dict[str, Any]) -> None:
    """fairseq ignores a misspelt override, and any that a recipe's checkpoint does not hold."""
    model = settings_of(state, "model")
    ours = [key for key in overrides if "moe" in key.split("_")]
    refuse_unknown(ours, {*OUR_KEYS, *model, *settings_of(state, "criterion")})
    said = {key: overrides[key] for key in model_keys() & set(overrides)}
    if said.keys() & {"moe_top1_expert", "moe_top_k"} == {"moe_top_k"}:
        said["moe_top1_expert"] = False
    elif said.get("moe_top1_expert"):
        said["moe_top_k"] = 1
    saved = saved_flags(model)
    require_same_meaning(saved | said, saved, said, "the checkpoint")
    # The file of initial embeddings has done its work, and may be gone.
    model |= {f"{side}_embed_path": None for side in SIDES} | said


def _complete_the_task(state: State, overrides: dict[str, Any]) -> None:
    """It may change `overrides`, which fairseq applies next."""
    card, task = card_of(state), settings_of(state, "task")
    if card.languages.tags and card.languages.tags.langs:
        task["lang_dict"] = None
    flags = task | {key: value for key, value in overrides.items() if key != "_name"}
    changes = task_settings.for_decoding(flags, card.languages, needs_pair=False)
    changes |= task_settings.for_own_dictionaries(flags | changes, card)
    task |= changes
    overrides |= {key: value for key, value in changes.items() if key in overrides}
