"""`fairseq-moe import` and `fairseq-moe export`."""

import json
from pathlib import Path

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.fork import read_fork
from fairseq_moe.checkpoints.hugging_face import read_folder, write_folder
from fairseq_moe.errors import InputError
from fairseq_moe.text.pieces import PIECES_FILE
from fairseq_moe.tools.inputs import inputs_of
from fairseq_moe.tools.inspection import complete_card
from fairseq_moe.tools.model_settings import (
    as_moe_checkpoint,
    complete_flags,
    read_moe,
    stock_flags,
)
from fairseq_moe.tools.output import new_output


def import_model(source: Path, output: Path, force: bool = False, data: Path | None = None) -> None:
    """`source` is the `NAME-shared.pt` of Meta's fork, or a Hugging Face NLLB-MoE folder."""
    shards = source.iterdir() if source.is_dir() else source.parent.glob("*-rank-*.pt")
    with new_output(output, force, *shards, *inputs_of([source], data)) as draft:
        if source.is_dir():
            weights, settings = read_folder(source)
            model = Checkpoint(weights, {})
        else:
            model, settings = read_fork(source)
            settings = stock_flags(model) | settings
        complete_card(model, data)
        as_moe_checkpoint(model, settings, source).write(draft)


def export_model(checkpoint: Path, data: Path | None, output: Path, force: bool = False) -> None:
    """Write a Hugging Face NLLB-MoE folder, with the model's dictionary as `vocab.json`."""
    weight_files = "model*.safetensors*", "pytorch_model*"
    with new_output(output, force, *inputs_of([checkpoint], data), folder_of=weight_files) as draft:
        model = read_moe(checkpoint)
        complete_card(model, data)
        if model.card.dictionaries is None:
            raise InputError(f"{checkpoint} does not hold its dictionary; give --data.")
        write_folder(model.weights, complete_flags(model), draft)
        ids = {symbol: index for index, symbol in enumerate(model.card.dictionaries.target)}
        (draft / "vocab.json").write_text(json.dumps(ids))
        if model.card.tokeniser:
            (draft / PIECES_FILE).write_bytes(model.card.tokeniser.model)
