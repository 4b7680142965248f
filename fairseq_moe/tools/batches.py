"""Sentences and their references, from binarised or raw text, as a checkpoint's model reads them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from fairseq_moe.checkpoints.coders import Coders
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.flags.typed import max_length
from fairseq_moe.text.coding import PAD, Markers
from fairseq_moe.text.languages import Pair, parse_pairs
from fairseq_moe.text.parallel import ParallelText, count_lines
from fairseq_moe.tools.inspection import language_pairs, open_task
from fairseq_moe.tools.model_settings import complete_flags
from fairseq_moe.transformer.model import Transformer

MAX_TOKENS = 4096


class Sentence(NamedTuple):
    language: str
    """Like "en-de"."""
    source: list[int]
    """Empty for a language model."""
    previous: list[int]
    """The decoder's input."""

    @property
    def length(self) -> int:
        return max(len(self.source), len(self.previous))

    def fits(self, limits: tuple[int, int]) -> bool:
        return len(self.source) <= limits[0] and len(self.previous) <= limits[1]


class Batch(NamedTuple):
    language: str
    """That of its first sentence."""
    source: Tensor | None
    previous: Tensor
    targets: Tensor | None
    """(B) Each sentence's target language, by its place among the model's tags."""

    @classmethod
    def of(cls, sentences: Sequence[Sentence], checkpoint: Checkpoint) -> "Batch":
        languages, sources, previous = zip(*sentences, strict=True)
        tags, targets = checkpoint.card.languages.tags, None
        if tags and tags.langs and checkpoint.settings().get("moe_route_by") == "language":
            targets = torch.tensor([tags.langs.index(each.split("-")[1]) for each in languages])
        return cls(
            languages[0], _padded(sources) if sources[0] else None, _padded(previous), targets
        )

    def inputs_for(self, model: Transformer) -> list[Any]:
        """The first arguments of `model.features`."""
        device = model.decoder.embed_tokens.weight.device
        tensors = self.source, self.previous, self.targets
        return [None if each is None else each.to(device, non_blocking=True) for each in tensors]


def length_limits(checkpoint: Checkpoint) -> tuple[int, int]:
    flags = complete_flags(checkpoint)
    return max_length(flags, "encoder"), max_length(flags, "decoder")


def from_data(checkpoint: Checkpoint, data: Path, subset: str, pair: str | None) -> Iterator[Batch]:
    """`pair` is like "en-de". None is every pair."""
    warnings.filterwarnings("ignore", ".*pin_memory")  # fairseq always asks for it.
    limits = length_limits(checkpoint)
    for language in [pair] if pair else language_pairs(checkpoint, data):
        task = open_task(checkpoint, data, language)
        task.load_dataset(subset)
        batches = task.get_batch_iterator(
            task.dataset(subset),
            MAX_TOKENS,
            max_positions=limits if checkpoint.has_encoder else limits[1],
            ignore_invalid_inputs=True,
        )
        for sample in tqdm(batches.next_epoch_itr(shuffle=False), desc=language, disable=None):
            yield Batch.of(sentences_in(sample, language, subset), checkpoint)


def sentences_in(sample: dict[str, Any], language: str, subset: str) -> list[Sentence]:
    """Those of one of fairseq's batches."""
    if sample["target"] is None:
        raise InputError(
            f"the {subset} set of {language} has no references; choose another --subset."
        )
    first, previous = map(sample["net_input"].get, ("src_tokens", "prev_output_tokens"))
    if previous is None:
        return [Sentence(language, [], ids) for ids in _unpadded(first)]
    return [
        Sentence(language, *ids) for ids in zip(_unpadded(first), _unpadded(previous), strict=True)
    ]


def from_text(checkpoint: Checkpoint, prefix: str, pair: str | None) -> Iterator[Batch]:
    corpus = RawCorpus(checkpoint, prefix, pair)
    for direction, text in corpus.texts.items():
        lines = tqdm(text, "-".join(direction), unit=" lines", disable=None)
        yield from in_batches(corpus.encoded(lines, direction), checkpoint)


class RawCorpus:
    """Raw files, named as for `prepare`. All are checked before any is used."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prefix: str,
        pair: str | None,
        count: Callable[[Path], int] = count_lines,
    ) -> None:
        self._coders, languages = Coders(checkpoint), checkpoint.card.languages
        pairs = [
            languages.direction(*each) for each in parse_pairs([pair] if pair else languages.pairs)
        ]
        if not pairs:
            raise SettingError(
                f"{checkpoint.path} names no directions of its own; give --lang-pair."
            )
        self.texts = {each: ParallelText.find(prefix, *each, count) for each in pairs}
        self._tags, self._limits = languages.tags, length_limits(checkpoint)

    def encoded(self, lines: Iterable[tuple[str, str]], direction: Pair) -> Iterator[Sentence]:
        """Without the pairs that have an empty side, or are too long."""
        coders = self._coders.of(*direction)
        markers = Markers.of(self._tags, *direction, coders)
        for source_line, target_line in filter(all, lines):
            source = markers.source(coders[0].encode([source_line])[0])
            previous = [markers.target_start, *markers.forced, *coders[1].encode([target_line])[0]]
            if (sentence := Sentence("-".join(direction), source, previous)).fits(self._limits):
                yield sentence


def alike_in_length(
    sentences: Iterable[Sentence], checkpoint: Checkpoint, size: int = MAX_TOKENS
) -> list[Batch]:
    """Batches with little padding."""
    return list(in_batches(sorted(sentences, key=lambda each: each.length), checkpoint, size))


def in_batches(
    sentences: Iterable[Sentence], checkpoint: Checkpoint, size: int = MAX_TOKENS
) -> Iterator[Batch]:
    """Each of about `size` tokens."""
    batch: list[Sentence] = []
    tokens = 0
    for sentence in sentences:
        batch.append(sentence)
        if (tokens := tokens + sentence.length) >= size:
            yield Batch.of(batch, checkpoint)
            batch, tokens = [], 0
    if batch:
        yield Batch.of(batch, checkpoint)


def _padded(sentences: Sequence[list[int]]) -> Tensor:
    return pad_sequence(list(map(torch.tensor, sentences)), batch_first=True, padding_value=PAD)


def _unpadded(ids: Tensor) -> list[list[int]]:
    return [[each for each in row if each != PAD] for row in ids.tolist()]
