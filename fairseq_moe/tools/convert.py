"""`fairseq-moe import` and `fairseq-moe export`."""

import json
import shutil
from pathlib import Path

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.fork import read_fork
from fairseq_moe.checkpoints.hugging_face import read_folder, write_folder
from fairseq_moe.tools.configuration import (
    as_moe_checkpoint,
    complete_settings,
    read_moe,
    stock_settings,
)
from fairseq_moe.tools.inspection import open_task
from fairseq_moe.tools.output import new_output
from fairseq_moe.tools.prepare import PIECES_FILE


def import_model(source: Path, output: Path, force: bool = False) -> None:
    """`source` is the `NAME-shared.pt` of Meta's fork, or a Hugging Face NLLB-MoE folder."""
    shards = source.iterdir() if source.is_dir() else source.parent.glob("*-rank-*.pt")
    with new_output(output, force, source, *shards) as draft:
        if source.is_dir():
            weights, settings = read_folder(source)
            model = Checkpoint(weights, {})
        else:
            model, settings = read_fork(source)
            settings = stock_settings(model) | settings
        as_moe_checkpoint(model, settings, source).write(draft)


def export_model(checkpoint: Path, data: Path, output: Path, force: bool = False) -> None:
    """Write a Hugging Face NLLB-MoE folder, with the dictionary of `data` as `vocab.json`."""
    with new_output(
        output, force, checkpoint, data, folder_of=("model*.safetensors*", "pytorch_model*")
    ) as draft:
        model = read_moe(checkpoint)
        words = open_task(model, data).target_dictionary
        write_folder(model.weights, vars(complete_settings(model.settings())), draft)
        (draft / "vocab.json").write_text(json.dumps(words.indices))
        if (data / PIECES_FILE).exists():
            shutil.copy(data / PIECES_FILE, draft)
