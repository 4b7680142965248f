"""The picture of the training table."""

from pathlib import Path

from matplotlib.figure import Figure


def plot_speeds(speeds: dict[str, dict[str, float]], baseline: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    systems = list(next(iter(speeds.values())))
    width = 0.85 / len(systems)
    for index, system in enumerate(systems):
        offset = (index - (len(systems) - 1) / 2) * width
        heights = [case.get(system, 0) / case[baseline] for case in speeds.values()]
        axes.bar([place + offset for place in range(len(speeds))], heights, width, label=system)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(speeds)), list(speeds))
    axes.set_ylabel(f"words/s, relative to {baseline}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    figure.savefig(path, dpi=110)
