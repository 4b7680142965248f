"""`fairseq-moe evaluate`."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from tqdm import tqdm

from fairseq_moe.checkpoints.coders import Coders
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import SettingError
from fairseq_moe.text.languages import Pair, parse_pairs
from fairseq_moe.text.parallel import ParallelText
from fairseq_moe.text.scoring import compare, metrics_for
from fairseq_moe.translator import Job, Translator

METRICS = ("BLEU", "chrF++")


def evaluate(
    models: list[Path],
    testpref: str,
    lang_pairs: list[str] | None = None,
    beam: int = 5,
    as_json: bool = False,
    **options: Any,
) -> None:
    """Print each model's scores in each direction. `options` are `Translator`'s."""
    pairs = _directions(models, lang_pairs)
    texts = {pair: list(ParallelText.find(testpref, *pair)) for pair in pairs}
    reports, outputs = [], defaultdict(list)
    with tqdm(
        total=len(models) * sum(map(len, texts.values())), unit=" lines", disable=None
    ) as bar:
        for path in models:
            translator = Translator(path, **options)
            for pair, text in texts.items():
                job = Job(translator, *pair, beam, split=False)
                outputs[pair].append(job([source for source, _ in text], bar.update))
            total, active = translator.parameter_counts
            reports.append({"model": str(path), "parameters": total, "active_parameters": active})
            del translator, job  # One model in memory at a time.

    scores, signatures = {}, {}
    for pair, text in texts.items():
        name, metrics = "-".join(pair), metrics_for(pair[1])
        references = [reference for _, reference in text]
        scores[name], signatures[name] = compare(outputs[pair], references, metrics)
    results: list[dict[str, Any]] = []
    for index, report in enumerate(reports):
        own = {name: rows[index] for name, rows in scores.items()}
        means = {metric: mean(row[metric] for row in own.values()) for metric in METRICS}
        results.append(report | {"directions": own, "mean": means})
    result = {"models": results, "signatures": signatures}
    print(json.dumps(result, indent=1) if as_json else _as_text(results, signatures))


def _directions(models: list[Path], asked: list[str] | None) -> list[Pair]:
    """By default the first model's. Each model is checked before any of them runs."""
    pairs = parse_pairs(asked or [])
    for path in models:
        checkpoint = Checkpoint.read(path, widen_experts=False)
        Coders(checkpoint)
        languages = checkpoint.card.languages
        pairs = pairs or languages.directions
        if not pairs:
            raise SettingError(f"{path} names no directions of its own; give --lang-pairs.")
        for pair in pairs:
            try:
                languages.direction(*pair)
            except SettingError as error:
                if not languages.pairs:
                    raise
                raise SettingError(
                    f"{path} does not translate {'-'.join(pair)}; give --lang-pairs that all "
                    f"models have, from {','.join(languages.pairs)}."
                ) from error
    return pairs


def _as_text(results: list[dict[str, Any]], signatures: dict[str, dict[str, str]]) -> str:
    several = len(results) > 1
    keys = [key for metric in METRICS for key in (metric, f"{metric} p")[: 1 + several]]
    rows = [["Direction", *["Model"] * several, *("p" if " " in key else key for key in keys)]]
    for name in (*signatures, "mean"):
        for result in results:
            scores = result["directions"].get(name, result["mean"])
            cells = (f"{scores[k]:.{3 if ' ' in k else 2}f}" if k in scores else "" for k in keys)
            rows.append([name, *[result["model"]] * several, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    alignments = "<" * (1 + several) + ">" * len(keys)
    lines = [
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, alignments, widths, strict=True)).rstrip()
        for row in rows
    ]
    lines += ["", *["p: the chance of such a difference from the first model by luck."] * several]
    lines += [
        "{model}: {parameters:,} parameters, {active_parameters:,} active for a token".format(
            **result
        )
        for result in results
    ]
    for metric in METRICS:
        users = defaultdict(list)
        for name, own in signatures.items():
            users[own[metric]].append(name)
        for signature, names in users.items():
            scope = f" of {', '.join(names)}" if len(users) > 1 else ""
            lines.append(f"{metric}{scope}: {signature}")
    return "\n".join(lines)
