"""Validation of the multilingual task, one direction at a time."""

import json
import logging
from argparse import Namespace
from functools import partial
from itertools import groupby
from statistics import mean
from typing import Any

import numpy as np
import torch
from fairseq import metrics
from fairseq.data import ConcatDataset, encoders
from fairseq.tasks import FairseqTask
from sacrebleu import BLEU
from torch import Tensor

from fairseq_moe.compat.patching import swapped
from fairseq_moe.errors import SettingError
from fairseq_moe.plugin.cards import flags_of, loaded_card, tokeniser_for
from fairseq_moe.text.languages import Languages
from fairseq_moe.text.scoring import sacrebleu_tokeniser

SUMS = "_direction_sums"  # The underscore hides a meter from the log.
ORDER = 4
# For each direction: the loss, its sample size, both lengths, and BLEU's matches and totals.
COLUMNS = 4 + 2 * ORDER

logger = logging.getLogger(__name__)


class ByDirection(ConcatDataset):
    """Each batch is of one direction, and has that dataset's place as its "direction"."""

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return self._direction(index), super().__getitem__(index)

    def _direction(self, index: int) -> int:
        return self._get_dataset_and_sample_index(index)[0]

    def collater(self, samples: list[tuple[int, Any]], **options: Any) -> dict[str, Any]:
        if not samples:
            return {}
        direction, items = samples[0][0], [item for _, item in samples]
        return self.datasets[direction].collater(items, **options) | {"direction": direction}

    @property
    def sizes(self) -> Any:
        """A dataset whose tags replace the ends of its sentences has none."""
        return np.array([self.size(index) for index in range(len(self))])

    def batch_by_size(self, indices: Any, *limits: Any, **options: Any) -> list:
        batch = super().batch_by_size
        groups = groupby(sorted(indices, key=self._direction), self._direction)
        return [b for _, group in groups for b in batch(np.array([*group]), *limits, **options)]


class DirectionScorer:
    """The `--eval-bleu` flags mean what they do under `--task translation`."""

    def __init__(self, task: Any, model: Any) -> None:
        args, flags = task.args, flags_of(task)
        if args.train_subset in args.valid_subset.split(","):
            raise SettingError("--eval-bleu needs a --valid-subset other than the training set.")
        self._task, self._model = task, model
        search = Namespace(**json.loads(args.eval_bleu_args))
        self._generator = FairseqTask.build_generator(task, [model], search)
        detokenising = json.loads(args.eval_bleu_detok_args) | {"tokenizer": args.eval_bleu_detok}
        self._detokeniser = encoders.build_tokenizer(Namespace(**detokenising))
        own_pieces = "sentencepiece" if tokeniser_for(loaded_card(task), flags) else None
        self._pieces = args.eval_bleu_remove_bpe or own_pieces
        tags = Languages.of(flags).tags
        assert tags
        self._tags = [task.target_dictionary.index(tags.symbol(name)) for name in task.langs]

    def sums(self, sample: dict[str, Any], log: dict[str, Any]) -> Tensor:
        """(directions, COLUMNS), so that every rank has the same shape to add up."""
        task, args = self._task, self._task.args
        target = task.lang_pairs[sample["direction"]].split("-")[1]
        with swapped(args, "target_lang", target):
            found = task.inference_step(self._generator, [self._model], sample)
        hypotheses = [self._text(best[0]["tokens"], "UNKNOWNTOKENINHYP") for best in found]
        references = [self._text(tokens, "UNKNOWNTOKENINREF") for tokens in sample["target"]]
        if args.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", hypotheses[0])
            logger.info("example reference: %s", references[0])
        tokeniser = "none" if args.eval_tokenized_bleu else sacrebleu_tokeniser(target)
        bleu = BLEU(tokenize=tokeniser, force=True).corpus_score(hypotheses, [references])
        loss = float(log["loss"]), float(log["sample_size"])
        sums = np.zeros((len(task.lang_pairs), COLUMNS))
        sums[sample["direction"]] = *loss, bleu.sys_len, bleu.ref_len, *bleu.counts, *bleu.totals
        return torch.from_numpy(sums)

    def _text(self, tokens: Tensor, unknown: str) -> str:
        """`unknown` differs between the two sides, so that two unknown words do not match."""
        words = self._task.target_dictionary
        ignored = [words.pad(), *self._tags]
        text = words.string(tokens.cpu(), self._pieces, False, ignored, unknown)
        return self._detokeniser.decode(text) if self._detokeniser else text


def log_directions(pairs: list[str], logging_outputs: list[dict[str, Any]]) -> None:
    if not (sums := [log[SUMS].cpu() for log in logging_outputs if SUMS in log]):
        return
    metrics.log_scalar(SUMS, torch.stack(sums).sum(0))
    for kind, score, name_of_mean in (("bleu", _bleu, "bleu"), ("loss", _loss, "loss_mean")):
        metrics.log_derived(name_of_mean, partial(_mean, score, slice(None)))
        for index, pair in enumerate(pairs):
            metrics.log_derived(f"{kind}_{pair}", partial(_mean, score, slice(index, index + 1)))


def _mean(score: Any, directions: slice, meters: Any) -> float | None:
    """Over those directions that have had a batch."""
    scores = [score(row) for row in meters[SUMS].sum[directions].tolist() if row[1]]
    return round(mean(scores), 3) if scores else None


def _loss(row: list[float]) -> float:
    return row[0] / row[1] / np.log(2)


def _bleu(row: list[float]) -> float:
    length, reference_length, *ngrams = map(round, row[2:])
    return BLEU.compute_bleu(ngrams[:ORDER], ngrams[ORDER:], length, reference_length, "exp").score
