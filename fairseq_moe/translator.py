"""Raw text in and raw text out, from a model file alone. It imports no fairseq."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import overload
from unicodedata import category

import torch

from fairseq_moe.checkpoints.coders import Coders
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.loading import load_model, model_flags, skeleton_for
from fairseq_moe.checkpoints.precision import DTYPES
from fairseq_moe.errors import SettingError, not_a_number, require_choice
from fairseq_moe.kernels.dtypes import no_autocast
from fairseq_moe.search.finished import Found
from fairseq_moe.search.requests import Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.search.searcher import Searcher
from fairseq_moe.settings import PRECISIONS
from fairseq_moe.text.codes import join_sentences, split_sentences
from fairseq_moe.text.coding import EOS, PAD, UNK, Markers
from fairseq_moe.text.lines import checked
from fairseq_moe.transformer.inference import prepare_for_decoding

LONGEST_LINE = 1_000_000
WIDEST_BEAM = MOST_WORKERS = 256
PART = 100  # Pieces in each part of a sentence that is too long for the model.

logger = logging.getLogger(__name__)


class Translator:
    """Several threads may call one."""

    def __init__(
        self,
        path: str | PathLike,
        precision: str = "fp32",
        device: str | torch.device | None = None,
        workers: int | None = None,
        compile: bool = False,
    ) -> None:
        """By default it runs on a GPU if there is one. int8 runs on the CPU."""
        require_choice("precision", precision, PRECISIONS)
        self.device = choose_device(device, precision)
        _check_workers(workers, self.device)
        self._path = Path(path)
        checkpoint = Checkpoint.read(self._path, widen_experts=False)
        self.coders, self.languages = Coders(checkpoint), checkpoint.card.languages
        self.model = load_model(checkpoint, self.device, DTYPES.get(precision, torch.float32))
        prepare_for_decoding(self.model, precision, compile)
        self.searcher = Searcher([self.model], is_fixed=True, compile=compile, workers=workers)

    @cached_property
    def parameter_counts(self) -> tuple[int, int]:
        """From the file, since the model may hold its weights in other forms."""
        checkpoint = Checkpoint.read(self._path, widen_experts=False)
        return skeleton_for(checkpoint, model_flags(checkpoint), self._path).parameter_counts()

    @overload
    def translate(  # type: ignore[overload-overlap]
        self,
        lines: str,
        source_lang: str | None = None,
        target_lang: str | None = None,
        beam: int = 5,
        split: bool = True,
    ) -> str: ...

    @overload
    def translate(
        self,
        lines: Iterable[str],
        source_lang: str | None = None,
        target_lang: str | None = None,
        beam: int = 5,
        split: bool = True,
    ) -> list[str]: ...

    def translate(
        self,
        lines: str | Iterable[str],
        source_lang: str | None = None,
        target_lang: str | None = None,
        beam: int = 5,
        split: bool = True,
    ) -> str | list[str]:
        """One translation for each line. With `split`, a line's sentences go one by one."""
        job = Job(self, source_lang, target_lang, beam, split)
        named = enumerate([lines] if isinstance(lines, str) else lines, 1)
        results = job([checked(line, f"line {number}", LONGEST_LINE) for number, line in named])
        return results[0] if isinstance(lines, str) else results


class Job:
    """Translates one text in one direction. Each call takes its next normalised lines."""

    def __init__(
        self,
        translator: Translator,
        source_lang: str | None,
        target_lang: str | None,
        beam: int,
        split: bool,
    ) -> None:
        self._translator, self._split, self._lines_done = translator, split, 0
        languages, config = translator.languages, translator.model.config
        widest = min(WIDEST_BEAM, config.output_size - 2)
        if not 1 <= beam <= widest:
            raise SettingError(f"--beam cannot be {beam}; set it from 1 to {widest}.")
        self._source, self._target = languages.direction(source_lang, target_lang)
        self._coders = translator.coders.of(self._source, self._target)
        self._markers = Markers.of(languages.tags, self._source, self._target, self._coders)
        langs = languages.tags.langs if languages.tags and config.decoder.language_tags else None
        self._language = langs.index(self._target) if langs else 0
        self._rules = Rules(beam, PAD, UNK, EOS)
        assert config.encoder
        self._longest = config.encoder.max_length - len(self._markers.source([]))

    def __call__(self, lines: list[str], progress: Callable[[int], object] = int) -> list[str]:
        """`progress` is told each further number of finished lines."""
        translator = self._translator
        owners, sentences = self._sentences(lines)
        requests = [self._request(label, ids) for label, ids in enumerate(sentences)]
        unfinished, texts, cut = Counter(owners), [""] * len(sentences), []
        progress(len(lines) - len(unfinished))

        def take(found: Found) -> None:
            for label, hypotheses in found:
                if not hypotheses:
                    raise not_a_number()
                texts[label] = self._coders[1].decode(hypotheses[0].words)
                unfinished[owners[label]] -= 1
                if len(hypotheses[0].words) > requests[label].limit:
                    cut.append(label)
            progress(sum(not unfinished[line] for line in {owners[label] for label, _ in found}))

        with no_autocast(translator.device):
            translator.searcher.search(requests, self._rules, 1, take)
        for label in sorted(cut):
            self._warn(owners[label], f"a translation was cut at {requests[label].limit:,} pieces")

        by_line: list[list[str]] = [[] for _ in lines]
        for line, text in zip(owners, texts, strict=True):
            by_line[line].append(text)
        self._lines_done += len(lines)
        return [join_sentences(parts, self._target) for parts in by_line]

    def _request(self, label: int, ids: list[int]) -> Request:
        """The limit is three times the source, in whole hundreds, or fairseq's default of 200."""
        markers, decoder = self._markers, self._translator.model.config.decoder
        limit = min(max(200, 100 * math.ceil(3 * len(ids) / 100)), decoder.max_length - 1)
        source = markers.source(ids)
        return Request(label, source, markers.target_start, limit, markers.forced, [self._language])

    def _sentences(self, lines: list[str]) -> tuple[list[int], list[list[int]]]:
        """The line that each sentence comes from, and its ids."""
        coder = self._coders[0]
        texts = [
            (index, text)
            for index, line in enumerate(lines)
            if not _is_blank(line)
            for text in (split_sentences(line, self._source) if self._split else [line])
        ]
        owners, sentences = [], []
        for (index, _), ids in zip(texts, coder.encode([text for _, text in texts]), strict=True):
            parts = [ids] if ids else []
            if len(ids) > self._longest:
                parts = coder.in_parts(ids, min(PART, self._longest))
                cause = f"a sentence has {len(ids):,} pieces and the model reads {self._longest:,}"
                self._warn(index, f"{cause}, so it is translated in {len(parts):,} parts")
            owners += [index] * len(parts)
            sentences += parts
        return owners, sentences

    def _warn(self, index: int, message: str) -> None:
        logger.warning("warning: line %d: %s.", self._lines_done + index + 1, message)


def _is_blank(line: str) -> bool:
    """Also where it holds invisible characters, such as a space of no width."""
    return all(category(character) in ("Cf", "Zs") for character in line)


def _check_workers(workers: int | None, device: torch.device) -> None:
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MOST_WORKERS):
        raise SettingError(f"--workers cannot be {workers}; set it from 1 to {MOST_WORKERS}.")
    if workers not in (None, 1) and device.type != "cpu":
        raise SettingError("--workers is for a CPU; drop it, or add --device cpu.")


def choose_device(asked: str | torch.device | None, precision: str) -> torch.device:
    on_gpu = asked is None and precision != "int8" and torch.cuda.is_available()
    try:
        device = torch.empty(0, device=asked or ("cuda" if on_gpu else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise SettingError(f"torch cannot use --device {asked} here; try cpu.") from error
    if precision == "int8" and device.type != "cpu":
        raise SettingError("--precision int8 runs on a CPU; drop --device.")
    return device
