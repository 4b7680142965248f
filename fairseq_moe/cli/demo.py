"""`fairseq-moe demo`: from raw text to a translation and its BLEU, through the real commands."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from fairseq_moe.cli.grammar import Phrase, corpus, write_corpus
from fairseq_moe.cli.paths import USER_DIR

SIZES = {"train": 20_000, "valid": 200, "test": 300}
UPDATES = 800

PREPARE = "prepare -s en -t de --trainpref train --validpref valid --destdir data-bin"
TRAIN = f"""data-bin --arch moe_transformer_tiny --moe-expert-count 4
    --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 128
    --encoder-normalize-before --decoder-normalize-before --share-all-embeddings --dropout 0
    --criterion moe_label_smoothed_cross_entropy --label-smoothing 0.1 --distributed-world-size 1
    --optimizer adam --adam-betas (0.9,0.98) --lr 0.006 --clip-norm 1
    --lr-scheduler polynomial_decay --warmup-updates 100 --total-num-update {UPDATES}
    --max-tokens 1536 --max-update {UPDATES} --no-epoch-checkpoints --num-workers 0
    --log-format json --log-interval 50"""
PACK = "pack checkpoints/checkpoint_last.pt --output model.pt"
TRANSLATE = "translate model.pt --input test.en --output translation.de"


def run_demo(output: Path | None) -> None:
    if output is None:
        with TemporaryDirectory(prefix="fairseq-moe-demo-") as folder:
            _demo(Path(folder))
        return
    try:
        output.mkdir(parents=True)
    except OSError as error:
        sys.exit(f"error: cannot create {output} ({error.strerror}); give --output a new folder.")
    _demo(output)


def _demo(folder: Path) -> None:
    splits = corpus(SIZES)
    write_corpus(splits, folder)
    print(f"Wrote a synthetic English-German corpus to {folder}:")
    print(f"{SIZES['train']:,} sentences to train on, and {SIZES['test']} unseen ones to test.")

    list(_run("moe", PREPARE.split(), folder))
    for line in _run("train", [*TRAIN.split(), "--user-dir", str(USER_DIR)], folder):
        if "| train_inner |" in line:
            _show_progress(json.loads(line[line.index("{") :]))
    for step in (PACK, TRANSLATE):
        list(_run("moe", step.split(), folder))
    _show_result(splits["test"], (folder / "translation.de").read_text("utf-8").splitlines())


def _run(command: str, arguments: list[str], folder: Path) -> Iterator[str]:
    """Print a command, run it and yield its lines. If it fails, show them all and stop."""
    print(f"\n$ fairseq-{command} {shlex.join(arguments)}", flush=True)
    # As a module of this interpreter, so that no environment has to be active.
    module = "fairseq_moe.cli" if command == "moe" else f"fairseq_cli.{command}"
    program = [sys.executable, "-u", "-X", "utf8", "-m", module, *arguments]
    lines = []
    with subprocess.Popen(
        program, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            yield line.rstrip("\n")
    if process.returncode:
        sys.exit(f"{''.join(lines)}\nerror: fairseq-{command} failed; its output is above.")


def _show_progress(log: dict[str, str]) -> None:
    print(
        f"update {log['num_updates']:>4}/{UPDATES}  loss {float(log['loss']):.3f}  "
        f"busiest expert {float(log['moe_max_load']):.2f}x the mean  "
        f"{float(log['wps']):,.0f} words/s",
        flush=True,
    )


def _show_result(test: list[Phrase], translations: list[str]) -> None:
    from sacrebleu import corpus_bleu

    for pair, translation in zip(test[:3], translations, strict=False):
        print(
            f"\nsource:      {pair.english}\ntranslation: {translation}\nreference:   {pair.german}"
        )
    print(f"\nBLEU = {corpus_bleu(translations, [[pair.german for pair in test]]).score:.1f}")
