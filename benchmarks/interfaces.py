"""Each of fairseq's interfaces from start to end, on a size that no kernel was tuned for."""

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
            --valid-subset test --batch-size {BATCH} --optimizer adam --lr 1e-5 --max-epoch 2
            --save-dir {data}/run --restore-file none --num-workers 0""",
        "validate": f"{loading} --task translation --valid-subset test",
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
            harness.write_corpus(data, WORDS, LENGTH, count, "test")
            lines = (" ".join(f"w{i * j % 997}" for j in range(LENGTH)) for i in range(count))
            (data / "input").write_text("\n".join(lines))
            ours, stock = (_interfaces(data, kind) for kind in KINDS)
            for name in ours:
                times = (harness.in_new_process(_seconds, calls[name]) for calls in (ours, stock))
                cells.setdefault(name, []).append(" / ".join(f"{time:.2f}" for time in times))
    harness.print_header("Interface", *(f"{count} sentences" for count in SENTENCES))
    for name, row in cells.items():
        harness.print_row(name, *row)
