"""`fairseq-generate` on an MoE model, beside stock fairseq and CTranslate2 on its dense twin."""

import re
import shlex
import shutil
import subprocess
import sys
import time
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from fairseq.data import Dictionary
from fairseq.data.data_utils import load_indexed_dataset

from benchmarks import harness, training
from fairseq_moe.cli.paths import USER_DIR


class Case(NamedTuple):
    size: str = "tiny"
    experts: int = 8
    length: int = 15
    beam: int = 5
    batch: int = 64
    sentences: int = 128

    def __str__(self) -> str:
        return "{}, {} experts, length {}, beam {}, batch {}".format(*self)


class Models(NamedTuple):
    data: Path
    moe: Path
    dense: Path
    subset: str = "test"


CASES = [
    Case(),
    Case(experts=64),
    Case(batch=1, sentences=20),
    Case(beam=1, batch=128, sentences=256),
    Case(length=100, batch=16, sentences=16),
    Case("base", batch=16, sentences=80),
    Case("base", beam=1, batch=1, sentences=25),
]
OVERRIDES = {"ours": {}, "ours, int8": {"moe_precision": "int8"}}
RESULT = re.compile(r"\(([\d.]+) sentences/s.*BLEU4 = ([\d.]+)", re.S)


def generate(flags: str, folder: str, as_program: bool = False) -> tuple[float, ...]:
    """Sentences a second, and BLEU."""
    flags += " --num-workers 0 --remove-bpe --required-batch-size-multiple 1"
    if as_program:
        command = [sys.executable, "-m", "fairseq_cli.generate", "--user-dir", str(USER_DIR)]
        output = subprocess.check_output(
            [*command, *shlex.split(flags)], stderr=subprocess.STDOUT, text=True
        )
    else:
        log = Path(folder, "generate.log")
        harness.in_new_process(harness.fairseq, "generate", flags, log)
        output = log.read_text()
    return tuple(map(float, RESULT.findall(output)[-1]))


def _ctranslate2(models: Models, case: Case, precision: str, fixed_length: bool) -> float:
    """Sentences a second, with the better of its two ways to use the cores."""
    import ctranslate2

    import_module("fairseq_moe.plugin")
    words = Dictionary.load(str(models.data / "dict.en.txt"))
    dataset = load_indexed_dataset(str(models.data / f"{models.subset}.en-de.en"), words)
    sources = [words.string(sentence).split() for sentence in dataset]
    lengths = {"min_decoding_length": case.length, "max_decoding_length": case.length}
    cores, speeds = torch.get_num_threads(), []
    with TemporaryDirectory() as folder:
        ctranslate2.converters.FairseqConverter(str(models.dense), str(models.data)).convert(
            folder, force=True
        )
        # Workers on separate batches would measure throughput where one sentence measures latency.
        for workers, each in ((1, cores), (cores if case.batch > 1 else 1, 1)):
            threads = {"inter_threads": workers, "intra_threads": each}
            translator = ctranslate2.Translator(folder, compute_type=precision, **threads)
            start = time.perf_counter()
            translator.translate_batch(
                sources,
                max_batch_size=case.batch,
                beam_size=case.beam,
                **lengths if fixed_length else {},
            )
            speeds.append(len(sources) / (time.perf_counter() - start))
    return max(speeds)


@cache
def random_model(root: Path, size: str, flags: str) -> Path:
    folder = root / str(len(list(root.iterdir())))
    harness.in_new_process(
        harness.fairseq,
        "train",
        f"""{root} {flags} {harness.size_flags(size)} --optimizer sgd --lr 1e-9 --max-tokens 200
        --max-update 1 --save-dir {folder} --no-epoch-checkpoints --no-save-optimizer-state
        --valid-subset train --disable-validation --num-workers 0 --distributed-world-size 1
        --encoder-normalize-before --decoder-normalize-before""",
    )
    return folder / "checkpoint_last.pt"


def run() -> None:
    """Untrained models, made to write sentences of one length."""
    systems = (*OVERRIDES, "stock dense", "CTranslate2", "CTranslate2, int8")
    harness.print_header("Case", *systems, "vs stock dense", "vs CTranslate2")
    with TemporaryDirectory() as folder:
        root = Path(folder)
        harness.write_corpus(root, 8000, 15, 100)
        for case in CASES:
            harness.write_corpus(root, 8000, case.length, case.sentences, "test")
            kinds = training.OURS.format(case.experts), training.SYSTEMS["stock dense"]
            models = Models(root, *(random_model(root, case.size, flags) for flags in kinds))
            flags = f"""{root} --beam {case.beam} --batch-size {case.batch}
                --min-len {case.length} --max-len-b {case.length}"""
            speeds = [
                *(
                    generate(f'{flags} --path {models.moe} --model-overrides "{o}"', folder)[0]
                    for o in OVERRIDES.values()
                ),
                generate(f"{flags} --path {models.dense}", folder)[0],
                *(
                    harness.in_new_process(_ctranslate2, models, case, p, True)
                    for p in ("float32", "int8")
                ),
            ]
            ratios = (f"{speeds[0] / other:.2f}x" for other in speeds[2:4])
            harness.print_row(str(case), *(f"{speed:.1f}" for speed in speeds), *ratios)


def run_trained(run: Path) -> None:
    """The models that the English to German recipe left in `run`, on its validation set."""
    with TemporaryDirectory() as folder:
        data = shutil.copytree(run / "data-bin", Path(folder, "data"))
        # An update too small to change a weight turns the dense twin into a stock checkpoint.
        stock = f"""{training.SYSTEMS["stock dense"]} --share-all-embeddings
            --finetune-from-model {shlex.quote(str(run.resolve() / "dense.pt"))}"""
        _compare_trained(Models(data, run / "moe.pt", random_model(data, "tiny", stock), "valid"))


def _compare_trained(models: Models) -> None:
    harness.print_header("System", "Sentences/s", "vs stock dense", "Whole command, s", "BLEU")
    overrides = OVERRIDES | {
        "ours, bf16": {"moe_precision": "bf16"},
        "ours, fairseq's search": {"moe_search": "fairseq"},
    }
    systems = {"stock dense": str(models.dense)} | {
        name: f'{models.moe} --model-overrides "{override}"' for name, override in overrides.items()
    }
    common, baseline = f"{models.data} --gen-subset {models.subset} --batch-size 64", 0.0
    for name, flags in systems.items():
        start = time.perf_counter()
        speed, bleu = generate(f"{common} --path {flags}", "", as_program=True)
        seconds, baseline = time.perf_counter() - start, baseline or speed
        harness.print_row(
            name, f"{speed:.0f}", f"{speed / baseline:.2f}x", f"{seconds:.1f}", f"{bleu:.2f}"
        )
    for precision in ("float32", "int8"):
        speed = harness.in_new_process(_ctranslate2, models, Case(), precision, False)
        harness.print_row(
            f"CTranslate2, {precision}", f"{speed:.0f}", f"{speed / baseline:.2f}x", "", ""
        )
