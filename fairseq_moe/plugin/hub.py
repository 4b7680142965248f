"""What `from_pretrained` returns, and the tokeniser of the commands that read raw text."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from fairseq.hub_utils import GeneratorHubInterface
from omegaconf import OmegaConf
from torch import Tensor

from fairseq_moe.checkpoints.card import Card
from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.plugin.cards import flags_of, loaded_card
from fairseq_moe.text.pieces import WORD_START, Tokeniser, join_pieces

MAX_TOKENS = 12_000  # As in fairseq-generate.


class OwnPieces:
    """A model's tokeniser as one of fairseq's `--bpe` encoders."""

    def __init__(self, tokeniser: Tokeniser, **options: Any) -> None:
        self.tokeniser, self._options = tokeniser, options

    @classmethod
    def of(cls, task: Any, bpe: Any) -> "OwnPieces | None":
        """None where the model has none, or where the settings `bpe` ask for another kind."""
        card, own = loaded_card(task), task.moe_tokeniser
        if card and card.other_tokenisers:
            own = card.tokeniser_of(flags_of(task)["source_lang"])
        if bpe is None or not bpe.get("_name"):
            return own and cls(own)
        if bpe._name != "sentencepiece":
            return None
        path = None if OmegaConf.is_missing(bpe, "sentencepiece_model") else bpe.sentencepiece_model
        given = Tokeniser.read(Path(path)) if path and Path(path).is_file() else None
        if given and card and card.tokeniser and given != card.tokeniser:
            raise InputError(f"{path} is not the model's tokeniser; drop --sentencepiece-model.")
        if (tokeniser := own if card and card.tokeniser else given or own) is None:
            return None
        if not bpe.get("sentencepiece_enable_sampling"):
            return cls(tokeniser)
        return cls(tokeniser, enable_sampling=True, alpha=bpe.sentencepiece_alpha)

    def encode(self, line: str) -> str:
        if self.tokeniser.is_in_pieces(line):
            return line.removeprefix("\ufeff")
        return " ".join(self.tokeniser.encode([line], out_type=str, **self._options)[0])

    def decode(self, line: str) -> str:
        """Under --remove-bpe, fairseq has joined the pieces already."""
        return join_pieces(line) if WORD_START in line else line


class Hub(GeneratorHubInterface):
    """One answer for each line, in the language that is asked for."""

    def __init__(self, cfg: Any, task: Any, models: Any) -> None:
        pieces = OwnPieces.of(task, cfg.bpe)
        if pieces:
            cfg.bpe = None
        super().__init__(cfg, task, models)
        self.bpe: Any = pieces or self.bpe
        self.card = cast(Card, loaded_card(task))
        self.languages = self.card.languages
        # The training run's batches may have been shorter than a sentence of this one.
        batches = cfg.dataset
        limits = np.ravel(self.max_positions).tolist()  # A language model has only one.
        self.source_limit = limits[0]
        batches.max_tokens = max(batches.max_tokens or MAX_TOKENS, self.source_limit)

    def sample(self, sentences: Any, beam: int = 1, verbose: bool = False, **options: Any) -> Any:
        """A line that is in pieces is answered in pieces, and a skipped one with a blank."""
        if isinstance(sentences, str):
            return self.sample([sentences], beam, verbose, **options)[0]
        sentences = list(sentences)
        own = isinstance(self.bpe, OwnPieces)
        with self._reading(options.get("source_lang"), options.get("target_lang")):
            tokens = list(map(self.encode, sentences))
        results = self.generate(tokens, beam, verbose, **options)
        return [
            (self.string if own and self.bpe.tokeniser.is_in_pieces(line) else self.decode)(
                hypotheses[0]["tokens"]
            )
            if hypotheses
            else ""
            for line, hypotheses in zip(sentences, results, strict=True)
        ]

    def generate(
        self,
        tokenized_sentences: Any,
        beam: int = 5,
        verbose: bool = False,
        skip_invalid_size_inputs: bool = False,
        *rest: Any,
        source_lang: str | None = None,
        target_lang: str | None = None,
        **options: Any,
    ) -> Any:
        """Each sentence's hypotheses, best first. A skipped sentence has none."""
        if self.cfg.generation.replace_unk or options.get("replace_unk"):
            raise SettingError("the hub does not take replace_unk; use fairseq-interactive.")
        single = torch.is_tensor(tokenized_sentences) and tokenized_sentences.dim() == 1
        sentences = [tokenized_sentences] if single else list(tokenized_sentences)
        kept = self._short_enough(sentences, skip_invalid_size_inputs)
        results: list[list] = [[] for _ in sentences]
        with self._direction(source_lang, target_lang):
            inputs = [sentences[index] for index in kept]
            found = super().generate(inputs, beam, verbose, False, *rest, **options) if kept else []
        for index, hypotheses in zip(kept, found, strict=True):
            results[index] = hypotheses
        return results[0] if single else results

    def string(self, tokens: Tensor) -> str:
        tags = self.languages.tags
        if tags is None or getattr(self.task.args, "keep_inference_langtok", False):
            return super().string(tokens)
        ids = [self.tgt_dict.index(tags.symbol(language)) for language in self.task.langs]
        return self.tgt_dict.string(tokens, extra_symbols_to_ignore=ids)

    def remove_bpe(self, sentence: str) -> str:
        own = isinstance(self.bpe, OwnPieces)
        return join_pieces(sentence) if own else super().remove_bpe(sentence)

    def decode(self, tokens: Tensor) -> str:
        return self.detokenize(self.remove_bpe(self.string(tokens)))

    def _short_enough(self, sentences: list[Tensor], skip: bool) -> list[int]:
        tags = self.languages.tags
        replaces_eos = tags and tags.lang_tok_replacing_bos_eos and not tags.lang_tok_after_eos
        tagged = tags and tags.encoder_langtok and not replaces_eos
        limit = self.source_limit - bool(tagged)
        for number, tokens in enumerate(sentences, 1):
            if len(tokens) > limit and not skip:
                raise InputError(
                    f"sentence {number} has {len(tokens):,} tokens, and the model reads {limit:,}; "
                    "split it, or pass skip_invalid_size_inputs=True."
                )
        return [index for index, tokens in enumerate(sentences) if len(tokens) <= limit]

    @contextmanager
    def _reading(self, source: str | None, target: str | None) -> Iterator[None]:
        """Meanwhile, it has the source language's own tokeniser."""
        usual, flags = self.bpe, flags_of(self.task)
        if isinstance(usual, OwnPieces) and self.card.other_tokenisers:
            pair = source or flags["source_lang"], target or flags["target_lang"]
            self.bpe = copy(usual)
            self.bpe.tokeniser = self.card.tokeniser_of(self.languages.direction(*pair)[0])
        try:
            yield
        finally:
            self.bpe = usual

    @contextmanager
    def _direction(self, source: str | None, target: str | None) -> Iterator[None]:
        if self.languages.tags is None:
            if self.languages.pairs:
                self.languages.direction(source, target)
            yield
            return
        args = self.task.args
        before = args.source_lang, args.target_lang
        source, target = self.languages.direction(source or before[0], target or before[1])
        dictionaries = getattr(self.task, "dicts", {})  # mBART's own task has none.
        dictionaries.setdefault(source, self.src_dict)
        dictionaries.setdefault(target, self.tgt_dict)
        args.source_lang, args.target_lang = source, target
        try:
            yield
        finally:
            args.source_lang, args.target_lang = before
