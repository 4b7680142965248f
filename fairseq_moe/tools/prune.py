"""`fairseq-moe prune`."""

from collections import defaultdict
from pathlib import Path

from tqdm import tqdm

from fairseq_moe.checkpoints.edits import keep_experts, undo_renormalisation
from fairseq_moe.checkpoints.selection import TokenSample
from fairseq_moe.errors import SettingError
from fairseq_moe.tools.configuration import complete_settings, read_moe
from fairseq_moe.tools.inspection import complete_card, records
from fairseq_moe.tools.output import data_files, new_output

PRUNABLE = ("softmax", "sigmoid", "cosine", "balanced", "expert_choice")


def prune(
    checkpoint: Path,
    data: Path,
    keep: int,
    output: Path,
    subset: str = "valid",
    lang_pair: str | None = None,
    force: bool = False,
) -> None:
    """Keep, in each layer, the experts that best preserve its outputs on the data."""
    with new_output(output, force, checkpoint, *data_files(data)) as draft:
        model = read_moe(checkpoint)
        args = complete_settings(model.settings())
        if args.moe_router not in PRUNABLE:
            raise SettingError(
                f"--moe-router {args.moe_router} has no score for each expert to prune by."
            )
        if not args.moe_top_k <= keep < args.moe_expert_count:
            raise SettingError(
                f"--keep cannot be {keep}; a token visits {args.moe_top_k} of {args.moe_expert_count} experts, "
                "so keep at least the first number and fewer than the second."
            )
        complete_card(model, data)
        samples: dict[str, TokenSample] = defaultdict(TokenSample)
        latest = {}
        for record in records(model, data, subset, lang_pair):
            samples[record.name].add(record.tokens, record.routing.logits, record.sentences)
            latest[record.name] = record
        fixed_route = (
            args.moe_route_by == "language" and bool(lang_pair) and args.moe_router != "sigmoid"
        )
        for name, record in tqdm(latest.items(), "layers", disable=None):
            kept = samples[name].best_experts(record.layer, keep, fixed_route)
            keep_experts(model.weights, name, kept)
            model.card = model.card.edited(f"{name} keeps the experts {kept.tolist()}")
            if fixed_route:
                mass = record.routing.probabilities[0, kept].sum().item()
                undo_renormalisation(model.weights, name, mass, args.moe_top_k)
        model.settings()["moe_expert_count"] = keep
        model.write(draft)
