"""Rearranges a model's words, and adds new ones."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fairseq_moe.checkpoints.file import EMBEDDINGS, OUTPUT, OUTPUT_BIAS, Checkpoint
from fairseq_moe.errors import InputError
from fairseq_moe.text.dictionaries import SPECIAL_SYMBOLS, Dictionaries

KEYS_BY_SIDE = (EMBEDDINGS[0],), (EMBEDDINGS[1], OUTPUT, OUTPUT_BIAS)
NEVER_WRITTEN = -100.0  # An output bias.
# A new word starts between the mean word and its relatives, so that it is seldom written unlearnt.
LIKENESS = 0.5

Relatives = dict[str, Sequence[int]]
"""For each new symbol, the ids of the old ones that it is like."""


def in_fairseq_order(model: Checkpoint) -> None:
    """Marian has its special symbols elsewhere. It lacks <s>, and a tag for its source."""
    assert model.card.dictionaries
    symbols, tags = model.card.dictionaries.target, model.card.languages.tags
    needed = (*SPECIAL_SYMBOLS, *(map(tags.symbol, tags.langs or ()) if tags else ()))
    if symbols[: len(SPECIAL_SYMBOLS)] == SPECIAL_SYMBOLS and set(needed) <= set(symbols):
        return
    ordered = tuple(dict.fromkeys((*SPECIAL_SYMBOLS, *symbols, *needed)))
    if OUTPUT_BIAS not in model.weights:
        raise InputError(
            f"the tokeniser of {model.path} does not number its words as its model does."
        )
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    rows = torch.tensor([ids.get(symbol, -1) for symbol in ordered])
    for key in (key for keys in KEYS_BY_SIDE for key in keys):
        model.weights[key] = model.weights[key][rows]
        model.weights[key][rows < 0] = NEVER_WRITTEN if key == OUTPUT_BIAS else 0
    model.card = replace(model.card, dictionaries=Dictionaries(ordered, ordered))


def add_words(model: Checkpoint, by_side: Sequence[Relatives]) -> None:
    """After the old ones, whose ids and rows stay."""
    assert model.card.dictionaries
    for keys, relatives in zip(KEYS_BY_SIDE, by_side, strict=True):
        for key in filter(model.weights.__contains__, keys if relatives else ()):
            old = model.weights[key]
            new = _rows_like(old.view(len(old), -1), relatives)
            model.weights[key] = torch.cat((old, new.view(-1, *old.shape[1:]).to(old.dtype)))
    sides = zip(model.card.dictionaries, by_side, strict=True)
    model.card = replace(
        model.card, dictionaries=Dictionaries(*((*old, *new) for old, new in sides))
    )


def _rows_like(rows: Tensor, relatives: Relatives) -> Tensor:
    related = torch.stack([rows[list(ids)].float().mean(0) for ids in relatives.values()])
    return rows.mean(0, dtype=torch.float32).lerp(related, LIKENESS)
