"""Gives our models their search, their tokeniser and their hub."""

from typing import Any

from fairseq import hub_utils
from fairseq.models import BaseFairseqModel
from fairseq.search import DiverseBeamSearch
from fairseq.sequence_generator import EnsembleModel
from fairseq.tasks import FairseqTask

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import not_a_number
from fairseq_moe.plugin.generator import MoEAlignmentGenerator, MoEGenerator
from fairseq_moe.plugin.hub import Hub, OwnPieces
from fairseq_moe.plugin.language_model import MoELanguageModel
from fairseq_moe.plugin.model import is_ours
from fairseq_moe.plugin.translation import MoETransformerModel


@around(FairseqTask, "build_generator")
def _choose_the_search(
    build: Function,
    task: Any,
    models: Any,
    args: Any,
    seq_gen_cls: Any,
    extra_gen_cls_kwargs: dict | None,
    *rest: Any,
) -> Any:
    if seq_gen_cls or not all(map(is_ours, models)):
        return build(task, models, args, seq_gen_cls, extra_gen_cls_kwargs, *rest)
    kind, options = MoEGenerator, extra_gen_cls_kwargs or {}
    if alignment := getattr(args, "print_alignment", None):
        kind, options = MoEAlignmentGenerator, options | {"print_alignment": alignment}
    generator = build(task, models, args, kind, options, *rest)
    needs_attention = alignment or getattr(args, "replace_unk", None) is not None
    plain = not (needs_attention or getattr(args, "retain_dropout", False))
    generator.may_be_fast = plain and all(map(_allows_the_fast_search, models))
    if isinstance(search := getattr(generator, "search", None), DiverseBeamSearch):
        search.diversity_discount, search.candidate_multiple = 0, 2  # Main's way to PyPI's results.
    return generator


def _allows_the_fast_search(model: Any) -> bool:
    """A user's subclass may change what only fairseq's search would call."""
    unchanged = type(model) in (MoETransformerModel, MoELanguageModel)
    return unchanged and model.flags["moe_search"] == "auto"


@around(EnsembleModel, "forward_decoder")
def _refuse_nan(step: Function, ensemble: Any, *rest: Any) -> Any:
    """fairseq's searches would end in an assertion."""
    scores, attention = step(ensemble, *rest)
    if is_ours(ensemble.single_model) and scores[:, 0].isnan().any():
        raise not_a_number()
    return scores, attention


@around(FairseqTask, "build_bpe")
def _use_the_own_tokeniser(build: Function, task: Any, args: Any) -> Any:
    return (hasattr(task, "moe_tokeniser") and OwnPieces.of(task, args)) or build(task, args)


@around(BaseFairseqModel, "from_pretrained")
def _return_our_hub(_: Function, model_class: Any, *paths: str, **overrides: Any) -> Any:
    """Whichever class the user asks, only the checkpoint says which model it holds."""
    loaded = hub_utils.from_pretrained(*paths, archive_map=model_class.hub_models(), **overrides)
    hub = Hub if is_ours(loaded["models"][-1]) else hub_utils.GeneratorHubInterface
    return hub(loaded["args"], loaded["task"], loaded["models"])
