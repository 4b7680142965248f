"""Writes the card into each checkpoint that fairseq-train saves."""

from typing import Any

from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from fairseq.trainer import Trainer

from fairseq_moe.checkpoints.card import KEY, Card
from fairseq_moe.checkpoints.migrations import State, card_of
from fairseq_moe.compat.loading import editing
from fairseq_moe.compat.patching import Function, around
from fairseq_moe.plugin.cards import trained_on
from fairseq_moe.plugin.model import is_ours


@around(Trainer, "load_checkpoint")
def _carry_the_card_on(load: Function, trainer: Any, *rest: Any) -> Any:
    """Other translation models get one too, for `upcycle`, but are not held to it."""
    task, ours = trainer.task, is_ours(trainer.get_model())
    if not (ours or isinstance(task, TranslationTask | TranslationMultiSimpleEpochTask)):
        return load(trainer, *rest)

    def start_from(card: Card) -> None:
        card = trained_on(task, card if ours else Card(card.lineage, card.languages))
        task.load_state_dict({KEY: card.to_plain()})

    def go_on_from(state: State) -> None:
        start_from(card_of(state))

    start_from(Card())
    with editing(go_on_from):
        return load(trainer, *rest)
