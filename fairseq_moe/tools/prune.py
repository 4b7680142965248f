"""`fairseq-moe prune`."""

import math
from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from glob import escape
from pathlib import Path

from tqdm import tqdm

from fairseq_moe.checkpoints.edits import keep_experts, undo_renormalisation
from fairseq_moe.checkpoints.file import Checkpoint, int8_if_it_is
from fairseq_moe.checkpoints.loading import config_of
from fairseq_moe.checkpoints.selection import TokenSample
from fairseq_moe.errors import InputError, SettingError, require_at_least
from fairseq_moe.moe import MoEConfig
from fairseq_moe.settings import REPAIR_STEPS
from fairseq_moe.tools.batches import Batch, from_data, from_text
from fairseq_moe.tools.inputs import inputs_of
from fairseq_moe.tools.inspection import complete_card
from fairseq_moe.tools.model_settings import complete_flags, read_moe
from fairseq_moe.tools.output import new_output
from fairseq_moe.tools.records import records
from fairseq_moe.tools.repair.stages import repaired, tokens_for
from fairseq_moe.tools.repair.text import sample_of_data, sample_of_text


def prune(
    checkpoint: Path,
    data: Path | None,
    keep: int,
    output: Path,
    subset: str = "valid",
    lang_pair: str | None = None,
    force: bool = False,
    validpref: str | None = None,
    trainpref: str | None = None,
    repair_steps: int = REPAIR_STEPS,
) -> None:
    """Keep the experts that best preserve each layer's outputs, and teach them the others' work."""
    if (data is None) == (validpref is None):
        raise SettingError("give either --data, a binarised folder, or --validpref, raw files.")
    if validpref and subset != "valid":
        raise SettingError("--subset names a part of --data; drop it.")
    require_at_least("repair_steps", repair_steps, 0)
    if trainpref and not repair_steps:
        raise SettingError("--trainpref is for the repair, which --repair-steps 0 skips; drop one.")
    texts = _files_of(validpref) + _files_of(trainpref)
    with new_output(output, force, *texts, *inputs_of([checkpoint], data)) as draft:
        model, precision = read_moe(checkpoint), int8_if_it_is(checkpoint)
        moe = config_of(model, complete_flags(model), checkpoint).moe
        _require_prunable(moe, keep)
        complete_card(model, data, pair=lang_pair)
        if trainpref and data and not (model.has_encoder and model.card.tokeniser):
            raise SettingError(
                "--trainpref needs a translation model with a SentencePiece tokeniser; "
                "drop it, to repair on --data."
            )
        batches = (
            from_data(model, data, subset, lang_pair)
            if data
            else from_text(model, str(validpref), lang_pair)
        )
        sentences, tokens = [], tokens_for(repair_steps)
        if repair_steps and data and not trainpref:
            sentences = sample_of_data(model, data, subset, lang_pair, tokens)
        elif repair_steps:
            sentences = sample_of_text(model, str(trainpref or validpref), lang_pair, tokens)

        fixed_route = (
            moe.route_by == "language" and bool(lang_pair) and moe.router_class.scores_sum_to_one
        )
        pruned = _without_experts(model, batches, keep, fixed_route, draft.parent)
        if repair_steps:
            pruned = repaired(pruned, model, sentences, repair_steps, precision, draft.parent)
        pruned.write(draft, precision)


def _files_of(prefix: str | None) -> list[Path]:
    return list(Path(prefix).parent.glob(f"{escape(Path(prefix).name)}.*")) if prefix else []


def _without_experts(
    whole: Checkpoint, batches: Iterable[Batch], keep: int, fixed_route: bool, scratch: Path
) -> Checkpoint:
    samples: dict[str, TokenSample] = defaultdict(TokenSample)
    latest = {}
    for record in records(whole, batches):
        samples[record.name].add(record.tokens, record.routing.logits, record.sentences)
        latest[record.name] = record
    if not latest:
        raise InputError("every sentence is longer than the model reads; give other text.")
    cfg, args = deepcopy((whole.cfg, whole.args))  # Together, as one may hold the other.
    pruned = replace(whole, weights=dict(whole.weights), cfg=cfg, args=args)
    for name, record in tqdm(latest.items(), "choosing experts", disable=None):
        kept = samples[name].best_experts(record.layer, keep, fixed_route)
        keep_experts(pruned.weights, name, kept, scratch)
        pruned.card = pruned.card.edited(f"{name} keeps the experts {kept.tolist()}")
        if fixed_route:
            mass = record.routing.probabilities[0].cpu()[kept].sum().item()
            undo_renormalisation(pruned.weights, name, mass, record.layer.config.top_k)
    pruned.settings()["moe_expert_count"] = keep
    return pruned


def _require_prunable(moe: MoEConfig, keep: int) -> None:
    if not moe.router_class.prunable:
        raise SettingError(f"--moe-router {moe.router} has no score for each expert to prune by.")
    if not moe.top_k <= keep < moe.expert_count:
        raise SettingError(
            f"--keep cannot be {keep}; a token visits {moe.top_k} of {moe.expert_count} experts, "
            "so keep at least the first number and fewer than the second."
        )
    least = math.ceil(moe.top_k / moe.top_groups) * moe.expert_groups
    if least >= moe.expert_count:
        raise SettingError(
            f"this model cannot be pruned; its {moe.expert_groups} groups need all {least} experts."
        )
    if keep % moe.expert_groups or keep < least:
        raise SettingError(
            f"--keep cannot be {keep} with --moe-expert-groups {moe.expert_groups}; "
            f"keep a multiple of that, from {least}."
        )
