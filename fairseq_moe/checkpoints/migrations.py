"""Brings a checkpoint of an earlier release into today's format, in memory."""

from argparse import Namespace
from pathlib import Path, PurePath
from typing import Any

from fairseq_moe.checkpoints.card import FORMAT, KEY, UNKNOWN_RUN, Card
from fairseq_moe.errors import InputError
from fairseq_moe.settings import SIDES, placement_flags
from fairseq_moe.text.languages import Languages

State = dict[str, Any]

# PyPI's fairseq saves this beside sinusoidal positions, and its main does not. It holds nothing.
MARKER = ".embed_positions._float_tensor"


def settings_of(state: State, group: str) -> dict[str, Any]:
    """A live view: the command line saves some groups as a Namespace, and hydra as a dict."""
    values = state["cfg"].get(group) if state.get("cfg") else state.get("args")
    return vars(values) if isinstance(values, Namespace) else values or {}


def describe_ours(settings: Any) -> bool:
    """Whether a model's complete settings, in any of their containers, are those of one of ours."""
    return "moe_router" in (settings or ())


def migrate(state: State, path: Path) -> None:
    saved = (state.get("task_state") or {}).get(KEY)
    if saved and saved["format"] > FORMAT:
        raise InputError(f"{path} was written by a later fairseq-moe; upgrade the package.")
    if saved:
        saved.setdefault("other_tokenisers", {})  # Format 2 had none.
    if isinstance(state.get("args"), Namespace):
        _upgrade_early_fairseq(state["args"].__dict__)
    model = settings_of(state, "model")
    if saved or not describe_ours(model):
        return
    card = card_of(state)
    for side in SIDES:
        if origins := model.pop(f"moe_{side}_layer_origins", None):
            _name_the_moe_layers(model, side, origins)
            card = card.edited(f"the {side} keeps the layers {origins}")
    state["task_state"] = (state.get("task_state") or {}) | {KEY: card.to_plain()}
    if _learnt_without_positions(state):
        model["moe_no_sinusoids"] = True
    for key in [key for key in state["model"] if key.endswith(MARKER)]:
        del state["model"][key]


def card_of(state: State) -> Card:
    """For a checkpoint without one, as much as its settings tell."""
    if saved := (state.get("task_state") or {}).get(KEY):
        return Card.from_plain(saved)
    model, task = settings_of(state, "model"), settings_of(state, "task")
    data = PurePath(str(task.get("data"))).name
    run = (
        f"{UNKNOWN_RUN} on {data}, routed by {model.get('moe_router')}/{model.get('moe_route_by')}"
    )
    return Card((run,), Languages.of(task))


def _upgrade_early_fairseq(flags: dict[str, Any]) -> None:
    """As fairseq itself reads them."""
    flags.setdefault("task", "translation")
    if isinstance(flags.get("data"), list) and flags["data"]:
        flags["data"] = flags["data"][0]
    if "max_positions" in flags and "max_source_positions" not in flags:
        flags["max_source_positions"] = flags["max_target_positions"] = flags["max_positions"]


def _name_the_moe_layers(model: dict[str, Any], side: str, origins: list[int]) -> None:
    """After --layers-to-keep, 0.1.0 applied the frequency to the places that the layers had had."""
    own = model.get(f"{side}_moe_freq")
    frequency = model["moe_freq"] if own is None else own
    layers = [i for i, origin in enumerate(origins) if frequency and (origin + 1) % frequency == 0]
    model |= placement_flags(side, layers)


def _learnt_without_positions(state: State) -> bool:
    """On fairseq's main, 0.1.0 zeroed the sinusoids. An upcycled or imported model has not learnt."""
    model = settings_of(state, "model")
    sinusoidal = not model.get("no_token_positional_embeddings") and not (
        model.get("encoder_learned_pos") and model.get("decoder_learned_pos")
    )
    on_main = not any(key.endswith(MARKER) for key in state["model"])
    return sinusoidal and on_main and bool(settings_of(state, "optimizer"))
