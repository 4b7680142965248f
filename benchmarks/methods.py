"""A short run of each routing and balancing method, on a real corpus."""

import json
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

from benchmarks import harness, training

METHODS = [
    "--moe-router softmax",
    "--moe-router cosine",
    "--moe-router sigmoid",
    "--moe-router hash",
    "--moe-router balanced",
    "--moe-router expert_choice --decoder-moe-freq 0",
    "--moe-route-by sentence",
    "--moe-balance-loss none",
    "--moe-balance-loss none --moe-router sigmoid --moe-bias-update-rate 0.001",
    "--moe-balance-loss load_importance",
    "--moe-balance-scope update",
    "--moe-capacity-factor 1 --moe-batch-prioritized-routing",
    "--moe-second-expert-policy random",
    "--moe-second-expert-policy sampling",
    "--moe-shared-experts 1",
    "--moe-eom 0.2",
    "--moe-fom 0.2",
    "--moe-cmr --cmr-gate-drop 0.2 --cmr-gate-loss-wt 0.1 --cmr-gate-loss-p 0.8",
]
UPDATES = 100


def measure(data: Path, method: str) -> list[str]:
    with TemporaryDirectory() as folder:
        log = Path(folder, "log")
        flags = f"""{data} {training.OURS.format(8)} {harness.size_flags("tiny")} {method}
            --encoder-normalize-before --decoder-normalize-before --share-all-embeddings
            --label-smoothing 0.1 --optimizer adam --adam-betas (0.9,0.98) --lr 0.003
            --lr-scheduler inverse_sqrt --warmup-updates 50 --max-tokens 1024 --max-update {UPDATES}
            --log-format json --log-interval 10 --num-workers 0 --save-dir {folder} --no-save"""
        harness.in_new_process(harness.fairseq, "train", flags, log)
        lines = log.read_text().splitlines()
    steps, valid = (
        [json.loads(line[line.index("{") :]) for line in lines if f"| {tag} | {{" in line]
        for tag in ("train_inner", "valid")
    )
    late_load = mean(float(step["moe_max_load"]) for step in steps[len(steps) // 2 :])
    speed = median(float(step["wps"]) for step in steps)
    return [
        valid[-1]["valid_loss"],
        f"{late_load:.2f}",
        valid[-1]["valid_moe_unused"],
        f"{speed:,.0f}",
    ]


def run(data: Path) -> None:
    harness.print_header("Flags", "Validation loss", "Busiest expert", "Unused", "Words/s")
    for method in METHODS:
        harness.print_row(f"`{method}`", *measure(data, method))
