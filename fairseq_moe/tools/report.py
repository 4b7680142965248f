"""`fairseq-moe report`."""

import json
from pathlib import Path

from fairseq_moe.report.page import render
from fairseq_moe.report.usage import LayerUsage
from fairseq_moe.settings import SIDES
from fairseq_moe.tools.batches import from_data
from fairseq_moe.tools.inputs import inputs_of
from fairseq_moe.tools.inspection import complete_card
from fairseq_moe.tools.model_settings import read_moe
from fairseq_moe.tools.output import new_output
from fairseq_moe.tools.records import records


def report(
    checkpoint: Path,
    data: Path,
    output: Path,
    subset: str = "valid",
    lang_pair: str | None = None,
    as_json: bool = False,
    force: bool = False,
) -> None:
    """Write a page, or its numbers, on how the experts are used."""
    with new_output(output, force, *inputs_of([checkpoint], data)) as draft:
        model = read_moe(checkpoint)
        complete_card(model, data, pair=lang_pair)
        words = dict(zip(SIDES, model.card.dictionaries or (), strict=True))
        usage: dict[str, LayerUsage] = {}
        for record in records(model, from_data(model, data, subset, lang_pair)):
            new = LayerUsage(record.routing.expert_count, words[record.name.partition(".")[0]])
            usage.setdefault(record.name, new).add(record.language, record.ids, record.routing)
        layers = {name: layer.summary() for name, layer in usage.items()}
        title = f"Experts of {checkpoint.name} on the {subset} set"
        draft.write_text(
            json.dumps(layers, indent=1) if as_json else render(title, layers), encoding="utf-8"
        )
