"""`fairseq-moe prepare`."""

import io
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from fairseq.data import Dictionary
from fairseq.data.indexed_dataset import make_builder
from tqdm import tqdm

from fairseq_moe.errors import SettingError
from fairseq_moe.tools.output import new_output
from fairseq_moe.tools.parallel_text import ParallelText, sentences

PIECES_FILE = "sentencepiece.bpe.model"
# In the order of fairseq's dictionary. With a tab in their names, no sentence can contain them.
SPECIAL_PIECES: dict[str, Any] = {
    f"{name}_{key}": value
    for index, name in enumerate(("bos", "pad", "eos", "unk"))
    for key, value in (("id", index), ("piece", f"<\t{name}>"))
}
SAMPLED_SENTENCES = 5_000_000
LONGEST_SENTENCE_BYTES = 2**14


def prepare(
    source_lang: str,
    target_langs: list[str],
    prefixes: dict[str, str],
    destdir: Path,
    vocab_size: int = 8000,
    force: bool = False,
) -> None:
    """`prefixes` gives the files of "train", and optionally of "valid" and "test"."""
    languages = [source_lang, *target_langs]
    if len(set(languages)) < len(languages) or not all(
        name.replace("_", "").isalnum() for name in languages
    ):
        raise SettingError(
            "--source-lang and --target-lang must differ, and hold only letters, digits and _."
        )
    with new_output(destdir, force, folder_of=("*.idx", "dict.*.txt")) as draft:
        texts = {
            (split, target): ParallelText.find(prefix, source_lang, target)
            for split, prefix in prefixes.items()
            for target in target_langs
        }
        training = [text for (split, _), text in texts.items() if split == "train"]
        files = dict.fromkeys(path for text in training for path in (text.source, text.target))
        pieces = _learn_pieces(files, vocab_size, draft / PIECES_FILE)
        words = Dictionary()
        for index in range(words.nspecial, pieces.get_piece_size()):
            words.add_symbol(pieces.id_to_piece(index))
        for language in languages:
            words.save(str(draft / f"dict.{language}.txt"))
        for (split, target), text in texts.items():
            name = f"{split}.{source_lang}-{target}"
            stems = [f"{draft / name}.{language}" for language in (source_lang, target)]
            kept, dropped = _binarise(
                tqdm(text, name, disable=None), pieces, stems, split == "train"
            )
            print(
                f"{name}: {kept:,} pairs"
                + (f", after dropping {dropped:,} with an empty side" if dropped else "")
            )


def _learn_pieces(
    files: Iterable[Path], size: int, path: Path
) -> sentencepiece.SentencePieceProcessor:
    sentencepiece.set_random_generator_seed(1)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for file in files for line in sentences(file) if line),
            model_writer=(model := io.BytesIO()),
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            # Text must come back as it went in, or BLEU would use altered references.
            character_coverage=1.0,
            normalization_rule_name="identity",
            input_sentence_size=SAMPLED_SENTENCES,
            max_sentence_length=LONGEST_SENTENCE_BYTES,
            minloglevel=2,
            **SPECIAL_PIECES,
        )
    except RuntimeError as error:
        raise SettingError(
            f"--vocab-size {size} does not suit this text: {str(error).split('] ')[-1]}"
        ) from error
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def _binarise(
    pairs: Iterable[tuple[str, str]],
    pieces: sentencepiece.SentencePieceProcessor,
    stems: list[str],
    drop_empty: bool,
) -> tuple[int, int]:
    """How many pairs were kept, and how many dropped."""
    builders = [make_builder(f"{stem}.bin", "mmap", pieces.get_piece_size()) for stem in stems]
    kept = dropped = 0
    remaining: Iterator[tuple[str, str]] = iter(pairs)
    while chunk := list(islice(remaining, 10_000)):
        usable = [pair for pair in chunk if all(pair) or not drop_empty]
        kept, dropped = kept + len(usable), dropped + len(chunk) - len(usable)
        for side, builder in enumerate(builders):
            for ids in pieces.encode([pair[side] for pair in usable], add_eos=True):
                builder.add_item(torch.tensor(ids))
    for stem, builder in zip(stems, builders, strict=True):
        builder.finalize(f"{stem}.idx")
    return kept, dropped
