"""Gives the multilingual task the `--eval-bleu` flags of the bilingual one."""

from dataclasses import fields, make_dataclass
from typing import Any

from fairseq.data.multilingual.multilingual_data_manager import MultilingualDatasetManager
from fairseq.dataclass import FairseqDataclass
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.tasks.translation import TranslationConfig
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask as Task

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.plugin.directions import SUMS, ByDirection, DirectionScorer, log_directions


def _is_asked(owner: Any) -> bool:
    return getattr(owner.args, "eval_bleu", False)  # Older checkpoints lack the flag.


@around(Task, "add_args")
def _add_the_flags(add: Function, parser: Any) -> None:
    add(parser)
    own = [(f.name, f.type, f) for f in fields(TranslationConfig) if f.name.startswith("eval_")]
    gen_parser_from_dataclass(parser, make_dataclass("EvalBleu", own, bases=(FairseqDataclass,))())


@around(MultilingualDatasetManager, "load_into_concat_dataset")
def _keep_directions_apart(
    join: Function, manager: Any, split: str, datasets: Any, *rest: Any
) -> Any:
    if not _is_asked(manager):
        return join(manager, split, datasets, *rest)
    return ByDirection([dataset for _, dataset in datasets])


@around(Task, "build_model")
def _build_the_scorer(build: Function, task: Any, *rest: Any) -> Any:
    model = build(task, *rest)
    task.direction_scorer = DirectionScorer(task, model) if _is_asked(task) else None
    return model


@around(Task, "valid_step")
def _translate_too(step: Function, task: Any, sample: Any, *rest: Any) -> Any:
    loss, size, log = step(task, sample, *rest)
    if _is_asked(task):
        log[SUMS] = task.direction_scorer.sums(sample, log)
    return loss, size, log


@around(Task, "reduce_metrics")
def _log_each_direction(reduce: Function, task: Any, logging_outputs: Any, criterion: Any) -> None:
    reduce(task, logging_outputs, criterion)
    log_directions(task.lang_pairs, logging_outputs)
