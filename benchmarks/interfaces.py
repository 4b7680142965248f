"""Each of fairseq's interfaces from start to end, on a size that no kernel was tuned for."""

import json
import re
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from fairseq.models.transformer import TransformerModel

from benchmarks import decoding, harness, training

SIZE, WORDS, LENGTH, BATCH = "odd", 5003, 23, 48
SENTENCES = (4, 192)
KINDS = {"ours": training.OURS.format(12), "stock dense": training.SYSTEMS["stock dense"]}


def _hydra_flags(data: Path, kind: str) -> str:
    """The training run of `_interfaces`, as a recipe."""
    flags = re.findall(r"--(\S+) (\S+)", f"{KINDS[kind]} {harness.size_flags(SIZE)}")
    model = {name.replace("-", "_"): int(word) if word.isdigit() else word for name, word in flags}
    criterion, architecture = model.pop("criterion"), model.pop("arch")
    recipe = {
        "task": {"_name": "translation", "data": str(data)},
        # Under hydra, the stock model cannot be saved without `base_layers`.
        "model": {"_name": architecture, "base_layers": 0, **model},
        "criterion": {"_name": criterion},
        "optimizer": {"_name": "adam"},
        "lr_scheduler": {"_name": "fixed"},
    }
    (data / f"{architecture}.yaml").write_text(f"# @package _group_\n{json.dumps(recipe)}")
    return f"""--config-dir {data} --config-name {architecture} hydra.run.dir={data}/run
        dataset.train_subset=test dataset.batch_size={BATCH}
        optimization.lr=[1e-5] optimization.max_epoch=2 checkpoint.restore_file=none
        dataset.num_workers=0"""


def _translate_in_the_hub(checkpoint: Path, data: Path) -> None:
    import_module("fairseq_moe.plugin")
    hub = TransformerModel.from_pretrained(str(checkpoint.parent), checkpoint.name, str(data))
    hub.cfg.dataset.max_tokens, hub.cfg.dataset.batch_size = None, BATCH
    hub.translate((data / "input").read_text().splitlines(), min_len=LENGTH, max_len_b=LENGTH)


def _interfaces(data: Path, kind: str) -> dict[str, partial]:
    model = decoding.random_model(data, SIZE, KINDS[kind])
    loading = f"{data} --path {model} --batch-size {BATCH} --num-workers 0"
    lengths = f"--min-len {LENGTH} --max-len-b {LENGTH}"
    commands = {
        "train": f"""{data} {KINDS[kind]} {harness.size_flags(SIZE)} --train-subset test
            --batch-size {BATCH} --optimizer adam --lr 1e-5 --max-epoch 2
            --save-dir {data}/run --restore-file none --num-workers 0""",
        "hydra_train": _hydra_flags(data, kind),
        "validate": f"{loading} --task translation",
        "generate": f"{loading} {lengths}",
        "interactive": f"{loading} {lengths} --buffer-size {BATCH} --input {data}/input",
    }
    return {
        **{name: partial(harness.fairseq, name, flags) for name, flags in commands.items()},
        "hub": partial(_translate_in_the_hub, model, data),
    }


def _seconds(call: partial) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def run() -> None:
    """Seconds for ours and for stock dense, without importing torch and fairseq."""
    cells: dict[str, list[str]] = {}
    with TemporaryDirectory() as folder:
        data = Path(folder)
        harness.write_corpus(data, WORDS, LENGTH, 100)
        for count in SENTENCES:
            for split in ("valid", "test"):
                harness.write_corpus(data, WORDS, LENGTH, count, split)
            lines = (" ".join(f"w{i * j % 997}" for j in range(LENGTH)) for i in range(count))
            (data / "input").write_text("\n".join(lines))
            ours, stock = (_interfaces(data, kind) for kind in KINDS)
            for name in ours:
                times = (harness.in_new_process(_seconds, calls[name]) for calls in (ours, stock))
                cells.setdefault(name, []).append(" / ".join(f"{time:.2f}" for time in times))
    harness.print_header("Interface", *(f"{count} sentences" for count in SENTENCES))
    for name, row in cells.items():
        harness.print_row(name.replace("_", "-"), *row)
