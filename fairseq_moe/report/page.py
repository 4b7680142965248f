"""One self-contained HTML page from the layers' summaries."""

import base64
import io
import math
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 1em 0 }
th, td { padding: .25em .9em; border-bottom: 1px solid #ddd; text-align: left }
code { background: #eef1f5; padding: .1em .35em; border-radius: 3px }
img { max-width: 100% }
.unused { color: #b00020; font-weight: 600 }
"""


def render(title: str, layers: dict[str, dict[str, Any]]) -> str:
    experts = len(next(iter(layers.values()))["load"])
    unused = sum(len(layer["unused"]) for layer in layers.values())
    verdict = (
        _flagged(f"{unused} of {experts * len(layers)} experts are unused.")
        if unused
        else "Every expert is used."
    )
    overview = [
        [escape(name), f"{layer['tokens']:,}", f"{layer['max_load']:.2f}", f"{layer['entropy']:.2f}",
         _flagged(", ".join(map(str, layer["unused"]))) if layer["unused"] else "none"]
        for name, layer in layers.items()
    ]  # fmt: skip
    entropy = f"Entropy, nats (at most {math.log(experts):.2f})"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{escape(title)}</title><style>{STYLE}</style>
<h1>{escape(title)}</h1><p>{verdict}</p>
{_table(["Layer", "Tokens", "Busiest expert / mean", entropy, "Unused"], overview)}
{"".join(_section(name, layer) for name, layer in layers.items())}
</html>"""


def _section(name: str, layer: dict[str, Any]) -> str:
    rows = [
        [str(expert), f"{count / sum(layer['load']):.1%}" if count else _flagged("unused"),
         *(" ".join(f"<code>{escape(token)}</code>" for token in layer[kind][expert])
           for kind in ("characteristic_tokens", "characteristic_marks"))]
        for expert, count in enumerate(layer["load"])
    ]  # fmt: skip
    table = _table(["Expert", "Load", "Characteristic words", "Tags and punctuation"], rows)
    return f"<h2>{escape(name)}</h2>{_picture(layer)}{table}"


def _flagged(text: str) -> str:
    return f'<span class="unused">{text}</span>'


def _table(header: list[str], rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def _picture(layer: dict[str, Any]) -> str:
    languages, load = layer["load_by_language"], np.array(layer["load"])
    figure = Figure(figsize=(9.5, max(2.2, 0.9 + 0.22 * len(languages))), layout="constrained")
    bars, heat = figure.subplots(1, 2)
    bars.bar(range(len(load)), 100 * load / load.sum())
    bars.axhline(100 / len(load), color="black", linewidth=0.7, linestyle="--")
    bars.set(xlabel="expert", ylabel="% of choices")
    counts = np.array(list(languages.values()))
    image = heat.imshow(
        100 * counts / counts.sum(1, keepdims=True), aspect="auto", cmap="Blues", vmin=0
    )
    heat.set_yticks(range(len(languages)), list(languages), parse_math=False)
    heat.set(xlabel="expert")
    figure.colorbar(image, label="% of a pair's choices")
    for axes in (bars, heat):
        axes.locator_params(axis="x", integer=True)
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    source = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="Load of each expert, overall and by language" src="data:image/png;base64,{source}">'
