"""`fairseq-moe prepare`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from fairseq.data.indexed_dataset import make_builder
from tqdm import tqdm

from fairseq_moe.checkpoints.card import OTHER_PIECES, Card
from fairseq_moe.checkpoints.coders import Coders
from fairseq_moe.checkpoints.file import EMBEDDINGS, Checkpoint
from fairseq_moe.errors import SettingError
from fairseq_moe.text.coding import EOS, Coder
from fairseq_moe.text.dictionaries import Symbols, write_dictionary
from fairseq_moe.text.languages import Pair, listed
from fairseq_moe.text.parallel import ParallelText, balanced_lines, count_lines
from fairseq_moe.text.pieces import Tokeniser
from fairseq_moe.tools.output import new_output

VOCABULARY_SIZE = 8000

ByPair = dict[Pair, tuple[Coder, Coder]]


class Prepared(NamedTuple):
    longest: int
    """The tokens in a validation or test sentence, which fairseq must not skip."""
    multilingual: bool
    width: int | None
    """Of the model that lent its vocabulary."""


class Counts(NamedTuple):
    kept: int
    dropped: int
    longest: int
    """In tokens, on either side."""


def prepare(
    pairs: list[Pair],
    prefixes: dict[str, str],
    destdir: Path,
    vocab_size: int | None = None,
    model: Path | None = None,
    force: bool = False,
) -> Prepared:
    """`prefixes` gives the files of "train", "valid" and "test". `model` lends its vocabulary."""
    for source, _ in (pair for pair in pairs if pair[0] == pair[1]):
        raise SettingError(f"{source} is both the source and the target; give two languages.")
    if model and vocab_size is not None:
        raise SettingError("--model brings its vocabulary; drop --vocab-size.")
    if not (prefixes if model else "train" in prefixes):
        raise SettingError(
            "give --trainpref, or with --model any of it, --validpref and --testpref."
        )
    lender = Checkpoint.read(model, widen_experts=False) if model else None
    coders = _coders_of_model(lender, pairs, "train" in prefixes) if lender else None
    count = cache(count_lines)  # Multi-way files serve several pairs.
    texts = {
        (split, pair): ParallelText.find(prefix, *pair, count)
        for split, prefix in prefixes.items()
        for pair in pairs
    }
    inputs = [path for text in texts.values() for path in (text.source, text.target, model) if path]
    with new_output(
        destdir, force, *inputs, folder_of=("*.idx", "dict.*.txt", f"{OTHER_PIECES}*")
    ) as draft:
        training = {pair: text for (split, pair), text in texts.items() if split == "train"}
        coders = coders or _learn(
            training, count, VOCABULARY_SIZE if vocab_size is None else vocab_size
        )
        first = coders[pairs[0]][0]
        (lender.card if lender else Card(tokeniser=first.tokeniser)).write_folder(draft)
        for language, symbols in _dictionaries(coders).items():
            write_dictionary(symbols, draft / f"dict.{language}.txt")
        longest = _binarise_all(texts, coders, draft)
    width = lender.weights[EMBEDDINGS[0]].size(1) if lender else None
    return Prepared(longest, len(pairs) > 1 or bool(first.tags), width)


def _coders_of_model(checkpoint: Checkpoint, pairs: list[Pair], will_train: bool) -> ByPair:
    coders, tags, path = Coders(checkpoint), checkpoint.card.languages.tags, checkpoint.path
    if tags is None and len(pairs) > 1:
        raise SettingError(f"{path} has no language tags, so it takes one pair at a time.")
    langs = (tags and tags.langs) or ()
    for language in (name for pair in pairs for name in pair if langs and name not in langs):
        raise SettingError(
            f"{path} has no language {language}; it has {listed(langs, language)}, "
            "and `fairseq-moe extend` adds more."
        )
    for pair in () if will_train else pairs:
        checkpoint.card.languages.direction(*pair)
    return {pair: coders.of(*pair) for pair in pairs}


def _learn(texts: dict[Pair, ParallelText], count: Callable[[Path], int], size: int) -> ByPair:
    files: dict[str, dict[Path, int]] = defaultdict(dict)
    for pair, text in texts.items():
        for language, path in zip(pair, (text.source, text.target), strict=True):
            files[language][path] = count(path)
    tokeniser = Tokeniser.learn(balanced_lines(files), size)
    coder = Coder(tokeniser, tokeniser.pieces)
    return dict.fromkeys(texts, (coder, coder))


def _dictionaries(coders: ByPair) -> dict[str, Symbols]:
    found: dict[str, Symbols] = {}
    for pair, own in coders.items():
        for language, coder in zip(pair, own, strict=True):
            if found.setdefault(language, coder.symbols) != coder.symbols:
                raise SettingError(
                    f"the model has a dictionary for each side, so {language} cannot be on both."
                )
    return found


def _binarise_all(texts: dict[tuple[str, Pair], ParallelText], coders: ByPair, folder: Path) -> int:
    written: set[tuple] = set()
    longest = 0
    for (split, pair), text in texts.items():
        name = f"{split}.{'-'.join(pair)}"
        pieces = [coder.tokeniser for coder in coders[pair]]
        if (split, text.target, text.source, *pieces[::-1]) in written:
            continue  # fairseq reads those files the other way round.
        written.add((split, text.source, text.target, *pieces))
        stems = [f"{folder / name}.{language}" for language in pair]
        counts = _binarise(tqdm(text, name, disable=None), coders[pair], stems, split == "train")
        dropped = f", after dropping {counts.dropped:,} with an empty side"
        print(f"{name}: {counts.kept:,} pairs{dropped if counts.dropped else ''}")
        if split != "train":
            longest = max(longest, counts.longest)
    return longest


def _binarise(
    pairs: Iterable[tuple[str, str]],
    coders: tuple[Coder, Coder],
    stems: list[str],
    drop_empty: bool,
) -> Counts:
    builders = [
        make_builder(f"{stem}.bin", "mmap", len(coder.symbols))
        for stem, coder in zip(stems, coders, strict=True)
    ]
    kept = dropped = longest = 0
    remaining = iter(pairs)
    while chunk := list(islice(remaining, 10_000)):
        usable = [pair for pair in chunk if all(pair) or not drop_empty]
        kept, dropped = kept + len(usable), dropped + len(chunk) - len(usable)
        for side, builder in enumerate(builders):
            for ids in coders[side].encode([pair[side] for pair in usable]):
                builder.add_item(torch.from_numpy(np.array([*ids, EOS])))
                longest = max(longest, len(ids) + 1)
    for stem, builder in zip(stems, builders, strict=True):
        builder.finalize(f"{stem}.idx")
    return Counts(kept, dropped, longest)
