"""`fairseq-moe import` and `fairseq-moe export`."""

import sys
from pathlib import Path

from fairseq_moe.checkpoints.file import OUTPUT, Checkpoint
from fairseq_moe.checkpoints.foreign import stack_experts
from fairseq_moe.checkpoints.fork import read_fork
from fairseq_moe.checkpoints.hugging_face import reading, tokenizers, vocabulary
from fairseq_moe.checkpoints.hugging_face.writing import write_model
from fairseq_moe.checkpoints.words import in_fairseq_order
from fairseq_moe.errors import InputError, in_one_line
from fairseq_moe.flags.declared import Flags
from fairseq_moe.text.languages import listed
from fairseq_moe.tools.inputs import inputs_of
from fairseq_moe.tools.inspection import complete_card
from fairseq_moe.tools.model_settings import (
    as_moe_checkpoint,
    complete_flags,
    in_our_flags,
    require_weights_for,
    stock_flags,
)
from fairseq_moe.tools.output import new_output


def import_model(source: Path, output: Path, force: bool = False, data: Path | None = None) -> None:
    """`source` is a Hugging Face folder, or the `NAME-shared.pt` of Meta's fork."""
    shards = source.iterdir() if source.is_dir() else source.parent.glob("*-rank-*.pt")
    with new_output(output, force, *shards, *inputs_of([source], data)) as draft:
        if source.is_dir():
            try:
                model, flags = _read_folder(source, draft.parent, data is not None)
            except (KeyError, TypeError, AttributeError) as error:
                cause = in_one_line(error)
                raise InputError(
                    f"{source} has a JSON file of the wrong form ({cause})."
                ) from error
        else:
            model, flags = read_fork(source, draft.parent)
            flags = stock_flags(model) | flags
        complete_card(model, data)
        as_moe_checkpoint(model, flags, source).write(draft)
    if targets := model.card.languages.targets:
        print(f"{output} translates into {listed(targets)}.")


def _read_folder(folder: Path, scratch: Path, has_data: bool) -> tuple[Checkpoint, Flags]:
    config = reading.read_config(folder)
    flags, has_tokeniser = reading.flags_of(config), vocabulary.has_tokeniser(folder, config)
    if not has_tokeniser and (flags["moe_marian"] or not has_data):
        other_way = ", or give --data a folder whose dictionary has the model's order"
        raise InputError(
            f"{folder} has no SentencePiece tokeniser; add its files{other_way * (not flags['moe_marian'])}."
        )
    model = Checkpoint(reading.read_weights(folder, config), {}, path=folder)
    if has_tokeniser:
        model.card = vocabulary.read_card(folder, config, len(model.weights[OUTPUT]))
        in_fairseq_order(model)
        model.card.require_fitting_tokeniser(folder)
    model.weights = stack_experts(model.weights, flags.get("moe_expert_count", 0), scratch)
    return model, flags


def export_model(checkpoint: Path, data: Path | None, output: Path, force: bool = False) -> None:
    """Write a Hugging Face folder, and say how to translate with it."""
    together = "model*.safetensors*", "pytorch_model*", *tokenizers.FILES
    with new_output(output, force, *inputs_of([checkpoint], data), folder_of=together) as draft:
        model = Checkpoint.read(checkpoint)
        flags = complete_flags(model, in_our_flags(model))
        complete_card(model, data)
        if model.card.dictionaries is None:
            raise InputError(f"{checkpoint} does not hold its dictionary; give --data.")
        require_weights_for(model, flags, checkpoint)
        write_model(model.weights, flags, draft)
        tokenizers.write_tokenizers(model.card, draft, flags["max_source_positions"])
    if model.card.tokeniser and tokenizers.has_a_tokenizer(model.card.languages.tags):
        print(tokenizers.example(model.card, output))
    else:
        print(
            "note: no tokenizer of transformers gives this model its input, so only its "
            "dictionary is written, as vocab.json.",
            file=sys.stderr,
        )
