"""`fairseq-moe prune`."""

import math
from collections import defaultdict
from glob import escape
from pathlib import Path

from tqdm import tqdm

from fairseq_moe.checkpoints.edits import keep_experts, undo_renormalisation
from fairseq_moe.checkpoints.file import int8_if_it_is
from fairseq_moe.checkpoints.loading import config_of
from fairseq_moe.checkpoints.selection import TokenSample
from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.moe import MoEConfig
from fairseq_moe.tools.inputs import inputs_of
from fairseq_moe.tools.inspection import complete_card
from fairseq_moe.tools.model_settings import complete_flags, read_moe
from fairseq_moe.tools.output import new_output
from fairseq_moe.tools.records import from_data, from_text, records


def prune(
    checkpoint: Path,
    data: Path | None,
    keep: int,
    output: Path,
    subset: str = "valid",
    lang_pair: str | None = None,
    force: bool = False,
    validpref: str | None = None,
) -> None:
    """Keep, in each layer, the experts that best preserve its outputs on binarised or raw text."""
    if (data is None) == (validpref is None):
        raise SettingError("give either --data, a binarised folder, or --validpref, raw files.")
    if validpref and subset != "valid":
        raise SettingError("--subset names a part of --data; drop it.")
    texts = Path(validpref).parent.glob(f"{escape(Path(validpref).name)}.*") if validpref else ()
    with new_output(output, force, *texts, *inputs_of([checkpoint], data)) as draft:
        model = read_moe(checkpoint)
        moe = config_of(model, complete_flags(model), checkpoint).moe
        _require_prunable(moe, keep)
        complete_card(model, data, pair=lang_pair)
        batches = (
            from_data(model, data, subset, lang_pair)
            if data
            else from_text(model, str(validpref), lang_pair)
        )
        samples: dict[str, TokenSample] = defaultdict(TokenSample)
        latest = {}
        for record in records(model, batches):
            samples[record.name].add(record.tokens, record.routing.logits, record.sentences)
            latest[record.name] = record
        if not latest:
            raise InputError("every sentence is longer than the model reads; give other text.")
        fixed_route = (
            moe.route_by == "language" and bool(lang_pair) and moe.router_class.scores_sum_to_one
        )
        for name, record in tqdm(latest.items(), "layers", disable=None):
            kept = samples[name].best_experts(record.layer, keep, fixed_route)
            keep_experts(model.weights, name, kept, draft.parent)
            model.card = model.card.edited(f"{name} keeps the experts {kept.tolist()}")
            if fixed_route:
                mass = record.routing.probabilities[0].cpu()[kept].sum().item()
                undo_renormalisation(model.weights, name, mass, moe.top_k)
        model.settings()["moe_expert_count"] = keep
        model.write(draft, int8_if_it_is(checkpoint))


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
