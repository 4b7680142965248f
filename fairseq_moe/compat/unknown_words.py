"""`--replace-unk`: an <unk> becomes the source word that it attends to most, or its translation.

fairseq replaces after it has lost the source's unknown words, by alignments that it has not
computed. Here the generator replaces, and gives the new word an id beyond the model's vocabulary.
"""

from pathlib import Path
from typing import Any

import torch
from fairseq import utils
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import InputError

NO_FILE = "@@ "  # The flag's value when it is given alone.


class UnknownWordReplacer:
    """Stands in for a generator whose hypotheses have `attention`."""

    def __init__(self, generator: Any, task: Any, translations: dict[str, str]) -> None:
        self._generator, self._task, self._translations = generator, task, translations
        self._known_words = len(task.source_dictionary)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def generate(self, models: Any, sample: dict[str, Any], **options: Any) -> list[list[dict]]:
        source, words = sample["net_input"]["src_tokens"], self._task.target_dictionary
        known = source.where(source < self._known_words, self._task.source_dictionary.unk())
        inputs = sample | {"net_input": sample["net_input"] | {"src_tokens": known}}
        results = self._generator.generate(models, inputs, **options)
        for row, hypotheses in enumerate(results):
            places, texts = self._source_words(sample, row)
            for hypothesis in hypotheses if texts else ():
                tokens = hypothesis["tokens"]
                for step in (tokens == words.unk()).nonzero().flatten():
                    text = texts[hypothesis["attention"][places, step].argmax()]
                    tokens[step] = words.add_symbol(self._translations.get(text, text))
        return results

    def _source_words(self, sample: dict[str, Any], row: int) -> tuple[Tensor, list[str]]:
        """Their places in the padded row, and their text. A language tag is no word."""
        ids, words = sample["net_input"]["src_tokens"][row], self._task.source_dictionary
        tags = getattr(self._task, "data_manager", None) and self._task.args.langtoks["main"][0]
        places = ((ids != words.pad()) & (ids != words.eos())).nonzero().flatten()
        if tags:
            places = places[:-1] if self._task.args.lang_tok_replacing_bos_eos else places[1:]
        if "id" not in sample:  # fairseq-interactive
            return places, [words[index] for index in ids[places].tolist()]
        (dataset,) = self._task.datasets.values()
        return places, dataset.src.get_original_text(sample["id"][row]).split()


@around(FairseqTask, "build_generator")
def _replace_in_the_generator(
    build: Function, task: Any, models: Any, args: Any, *rest: Any
) -> Any:
    generator = build(task, models, args, *rest)
    if (table := getattr(args, "replace_unk", None)) is None:
        return generator
    task.keeps_unknown_words = True
    return UnknownWordReplacer(generator, task, utils.load_align_dict(table))


@around(FairseqTask, "get_interactive_tokens_and_lengths")
def _give_unknown_words_ids(
    encode: Function, task: Any, lines: list[str], encode_fn: Function
) -> Any:
    if not getattr(task, "keeps_unknown_words", False):
        return encode(task, lines, encode_fn)
    add_and_encode = task.source_dictionary.encode_line
    tokens = [add_and_encode(encode_fn(line)).to(torch.int64) for line in lines]
    return tokens, list(map(len, tokens))


@around(utils, "load_align_dict")
def _read_the_translations(_: Function, replace_unk: Any) -> dict[str, str] | None:
    if replace_unk is None:
        return None
    if replace_unk in (NO_FILE, "", True):
        return {}
    rows = [line.split() for line in Path(replace_unk).read_text("utf-8-sig").splitlines()]
    if any(len(row) == 1 for row in rows):
        raise InputError(f"each line of {replace_unk} needs a source word and its translation.")
    return {row[0]: row[1] for row in rows if row}


@around(utils, "replace_unk")
def _replace_nothing_more(_: Function, hypo_str: str, *rest: Any) -> str:
    return hypo_str
