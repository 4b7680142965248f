"""`fairseq-moe prepare`."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from fairseq.data.indexed_dataset import make_builder
from tqdm import tqdm

from fairseq_moe.errors import SettingError
from fairseq_moe.text.dictionaries import write_dictionary
from fairseq_moe.text.parallel import ParallelText, sentences
from fairseq_moe.text.pieces import PIECES_FILE, Tokeniser
from fairseq_moe.tools.output import new_output


class Counts(NamedTuple):
    kept: int
    dropped: int
    longest: int
    """In tokens, on either side."""


def prepare(
    source_lang: str,
    target_langs: list[str],
    prefixes: dict[str, str],
    destdir: Path,
    vocab_size: int = 8000,
    force: bool = False,
) -> int:
    """`prefixes` gives the files of "train", and optionally of "valid" and "test".

    Returns the tokens in the longest sentence of the last two, which fairseq must not skip.
    """
    languages = [source_lang, *target_langs]
    if len(set(languages)) < len(languages) or not all(
        name.replace("_", "").isalnum() for name in languages
    ):
        raise SettingError(
            "--source-lang and --target-lang must differ, and hold only letters, digits and _."
        )
    texts = {
        (split, target): ParallelText.find(prefix, source_lang, target)
        for split, prefix in prefixes.items()
        for target in target_langs
    }
    files: dict[str, dict[Path, None]] = {split: {} for split in prefixes}
    for (split, _), text in texts.items():
        files[split] |= dict.fromkeys((text.source, text.target))
    inputs, longest = [path for paths in files.values() for path in paths], 0
    with new_output(destdir, force, *inputs, folder_of=("*.idx", "dict.*.txt")) as draft:
        lines = (line for file in files["train"] for line in sentences(file) if line)
        tokeniser = Tokeniser.learn(lines, vocab_size)
        (draft / PIECES_FILE).write_bytes(tokeniser.model)
        symbols = tuple(map(tokeniser.processor.id_to_piece, range(len(tokeniser.processor))))
        for language in languages:
            write_dictionary(symbols, draft / f"dict.{language}.txt")
        for (split, target), text in texts.items():
            name = f"{split}.{source_lang}-{target}"
            stems = [f"{draft / name}.{language}" for language in (source_lang, target)]
            counts = _binarise(tqdm(text, name, disable=None), tokeniser, stems, split == "train")
            dropped = f", after dropping {counts.dropped:,} with an empty side"
            print(f"{name}: {counts.kept:,} pairs{dropped if counts.dropped else ''}")
            if split != "train":
                longest = max(longest, counts.longest)
    return longest


def _binarise(
    pairs: Iterable[tuple[str, str]], tokeniser: Tokeniser, stems: list[str], drop_empty: bool
) -> Counts:
    builders = [make_builder(f"{stem}.bin", "mmap", len(tokeniser.processor)) for stem in stems]
    kept = dropped = longest = 0
    remaining = iter(pairs)
    while chunk := list(islice(remaining, 10_000)):
        usable = [pair for pair in chunk if all(pair) or not drop_empty]
        kept, dropped = kept + len(usable), dropped + len(chunk) - len(usable)
        for side, builder in enumerate(builders):
            for ids in tokeniser.encode([pair[side] for pair in usable], add_eos=True):
                builder.add_item(torch.tensor(ids))
                longest = max(longest, len(ids))
    for stem, builder in zip(stems, builders, strict=True):
        builder.finalize(f"{stem}.idx")
    return Counts(kept, dropped, longest)
