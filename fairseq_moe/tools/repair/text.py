"""The text to repair on: a seeded sample of a corpus, with its directions mixed evenly."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, cycle, islice
from pathlib import Path
from random import Random

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.text.lines import lines_of
from fairseq_moe.tools.batches import RawCorpus, Sentence, length_limits, sentences_in
from fairseq_moe.tools.inspection import language_pairs, open_task

MOST_LINES = 250_000  # Raw text cannot be read at random, so the sample is from its start.
SWAPPED_SHARE = 0.15
ENDS = 2  # The tokens at each end of a sentence that may be markers or language tags.


def sample_of_data(
    checkpoint: Checkpoint, data: Path, subset: str, pair: str | None, tokens: int
) -> list[Sentence]:
    """From the train split or, for a direction that has none, from `subset`."""
    languages = [pair] if pair else language_pairs(checkpoint, data)
    random, limits = Random(0), length_limits(checkpoint)

    def drawn(language: str) -> Iterator[Sentence]:
        split = "train" if _has_training_text(data, language) else subset
        task = open_task(checkpoint, data, language)
        task.load_dataset(split)
        dataset = task.dataset(split)
        for index in _order(len(dataset), tokens, random):
            (sentence,) = sentences_in(dataset.collater([dataset[index]]), language, split)
            if sentence.fits(limits):
                yield sentence

    return _mixed([drawn(language) for language in languages], tokens)


def sample_of_text(
    checkpoint: Checkpoint, prefix: str, pair: str | None, tokens: int
) -> list[Sentence]:
    random = Random(0)
    count = cache(lambda path: sum(1 for _ in islice(lines_of(path), MOST_LINES)))

    def drawn(text: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        lines = list(islice(text, MOST_LINES))
        yield from (lines[index] for index in _order(len(lines), tokens, random))

    corpus = RawCorpus(checkpoint, prefix, pair, count)
    return _mixed(
        [corpus.encoded(drawn(text), each) for each, text in corpus.texts.items()], tokens
    )


def up_to(tokens: float, sentences: Iterable[Sentence]) -> Iterator[Sentence]:
    """The first sentences, until they have so many tokens."""
    for sentence in sentences:
        yield sentence
        if (tokens := tokens - sentence.length) <= 0:
            return


def filled_up(sentences: list[Sentence], tokens: int) -> list[Sentence]:
    """The sentences, then copies with some words swapped for others of their language.

    The whole model has an answer for any input, and new inputs teach more than repeated ones.
    """
    random = Random(0)
    words: dict[tuple[str, str], list[int]] = defaultdict(list)
    for language, source, previous in sentences:
        words[language, "source"] += source[ENDS:-ENDS]
        words[language, "previous"] += previous[ENDS:-ENDS]

    def swapped(ids: list[int], others: list[int]) -> list[int]:
        ids = list(ids)
        for place in range(ENDS, len(ids) - ENDS):
            if random.random() < SWAPPED_SHARE:
                ids[place] = random.choice(others)
        return ids

    copies = (
        Sentence(
            name, swapped(source, words[name, "source"]), swapped(previous, words[name, "previous"])
        )
        for name, source, previous in cycle(sentences)
    )
    return list(up_to(tokens, chain(sentences, copies)))


def _has_training_text(data: Path, language: str) -> bool:
    def is_binarised(name: str) -> bool:
        return all((data / f"{name}.{suffix}").is_file() for suffix in ("idx", "bin"))

    if "-" not in language:  # A language model's files name no language.
        return is_binarised("train")
    sides = language.split("-", 1)
    return any(
        all(is_binarised(f"train.{pair}.{side}") for side in sides)
        for pair in (language, "-".join(reversed(sides)))
    )


def _order(count: int, most: int, random: Random) -> list[int]:
    return random.sample(range(count), min(count, most))


def _mixed(directions: list[Iterator[Sentence]], tokens: int) -> list[Sentence]:
    share, sentences = tokens / len(directions), list[Sentence]()
    while directions:  # Each is let go, with its corpus, before the next is read.
        sentences += up_to(share, directions.pop())
    Random(0).shuffle(sentences)
    return sentences
