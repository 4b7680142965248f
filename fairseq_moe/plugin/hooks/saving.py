"""Has each checkpoint that fairseq-train saves say what it is."""

from argparse import Namespace
from typing import Any

from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from fairseq.trainer import Trainer

from fairseq_moe.checkpoints.card import KEY, Card
from fairseq_moe.checkpoints.migrations import State, card_of
from fairseq_moe.compat.patching import Function, around
from fairseq_moe.compat.safe_loading import editing
from fairseq_moe.plugin.cards import trained_on
from fairseq_moe.plugin.config.containers import flat_flags
from fairseq_moe.plugin.model import is_ours


@around(Trainer, "load_checkpoint")
def _carry_the_card_on(load: Function, trainer: Any, *rest: Any) -> Any:
    """Other translation models get one too, for `upcycle`, but are not held to it."""
    task, model = trainer.task, trainer.get_model()
    ours = is_ours(model)
    if not (ours or isinstance(task, TranslationTask | TranslationMultiSimpleEpochTask)):
        return load(trainer, *rest)

    def start_from(card: Card) -> None:
        card = trained_on(task, card if ours else Card(card.lineage, card.languages))
        for side, kept in model.pruned_layers().items() if ours else ():
            card = card.edited(f"the {side} keeps the layers {kept}")
        task.load_state_dict({KEY: card.to_plain()})

    def go_on_from(state: State) -> None:
        start_from(card_of(state))

    start_from(Card())
    with editing(go_on_from):
        return load(trainer, *rest)


@around(Trainer, "state_dict")
def _save_the_model_as_it_is(state_dict: Function, trainer: Any) -> dict[str, Any]:
    state, model = state_dict(trainer), trainer.get_model()
    if is_ours(model):
        settings = state["cfg"]["model"]
        flags = flat_flags(settings) | model.flags_to_save()
        state["cfg"]["model"] = Namespace(**flags) if isinstance(settings, Namespace) else flags
    return state
