"""`--moe-train-only`."""

import re
from typing import Any

from torch import nn

from fairseq_moe.errors import SettingError

# By the names of their weights.
PARTS = {
    "experts": r"\.moe_layer\.(experts|shared|cmr\.dense)\.",
    "routers": r"\.moe_layer\.(router|cmr\.gate)\.",
    "embeddings": r"\.(embed_tokens|output_projection)\.",
}


def trained_parts(value: Any) -> set[str]:
    """A recipe may give them as a list."""
    parts = set(re.findall(r"[^,\s]+", value) if isinstance(value, str) else value or ())
    if unknown := parts - PARTS.keys():
        raise SettingError(
            f"--moe-train-only cannot hold {min(unknown)}; choose from {','.join(PARTS)}."
        )
    return parts


def freeze_all_but(model: nn.Module, parts: set[str]) -> None:
    model.requires_grad_(False)
    for part in sorted(parts):
        weights = [each for name, each in model.named_parameters() if re.search(PARTS[part], name)]
        if not weights:
            raise SettingError(
                f"the model has no {part} to train; drop them from --moe-train-only."
            )
        for weight in weights:
            weight.requires_grad_(True)
