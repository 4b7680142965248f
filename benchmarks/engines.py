"""`Translator` on an MoE model, beside CTranslate2 on its dense twin."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from fairseq.data import Dictionary
from fairseq.data.data_utils import load_indexed_dataset

from benchmarks import harness, rival
from benchmarks.decoding import Case, Models, random_models
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.loading import load_model
from fairseq_moe.checkpoints.precision import DTYPES
from fairseq_moe.search.requests import Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.search.searcher import Searcher
from fairseq_moe.text.coding import EOS, PAD, UNK
from fairseq_moe.transformer.inference import prepare_for_decoding

CASES = [
    Case(sentences=512),
    Case(sentences=30, batch=1),
    Case("base", sentences=128),
    Case("base", sentences=3, batch=1),
    Case(experts=64, sentences=512),
    Case(beam=1, sentences=2048),
    Case(length=100, sentences=64),
    Case("base", beam=1, sentences=3, batch=1),
    *(
        Case(size, words=words, sentences=sentences, batch=batch)
        for size, words, many in (
            ("tiny", 32_000, 256),
            ("base", 32_000, 128),
            ("base", 256_000, 32),
        )
        for batch, sentences in ((64, many), (1, many // 32))
    ),
]
PRECISIONS = "fp32", "int8"
THEIR_NAMES = {"fp32": "float32", "fp16": "float16", "int8": "int8"}
RATIOS = ("fp32", "fp32"), ("int8", "int8"), ("int8", "fp32")
ROUNDS = 5
Timer = Callable[[], float]
Engine = Callable[[list[list[str]]], list[list[str]]]
Setting = tuple[int, int, int]
"""CTranslate2's workers, threads for each, and sentences in a batch."""


def sources_of(models: Models) -> tuple[Dictionary, list[list[str]]]:
    words = Dictionary.load(str(models.data / "dict.en.txt"))
    dataset = load_indexed_dataset(str(models.data / f"{models.subset}.en-de.en"), words)
    return words, [words.string(sentence).split() for sentence in dataset]


def median_seconds(timers: dict[Any, Timer], rounds: int) -> dict[Any, float]:
    """They take turns, so that all meet the same noise."""
    runs = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: median(run[name] for run in runs) for name in timers}


def our_engine(
    models: Models, case: Case, precision: str, compile: bool, device: str = "cpu"
) -> Engine:
    """`Translator` without its tokeniser, since CTranslate2 has none, and with a fixed length."""
    words = sources_of(models)[0]
    model = load_model(
        Checkpoint.read(models.moe), torch.device(device), DTYPES.get(precision, torch.float32)
    )
    prepare_for_decoding(model, precision, compile)
    searcher = Searcher([model], is_fixed=True, compile=compile)
    rules = Rules(case.beam, PAD, UNK, EOS, min_length=case.length or 1)

    def translate(sources: list[list[str]]) -> list[list[str]]:
        requests = [
            Request(label, [*map(words.index, source), EOS], EOS, case.length or 200, (), [0])
            for label, source in enumerate(sources)
        ]
        found: dict = {}
        searcher.search(requests, rules, 1, found.update)
        return [[words[word] for word in found[n][0].words[:-1]] for n in range(len(sources))]

    return translate


class Rival(NamedTuple):
    """CTranslate2, with the dense twin."""

    folder: str
    device: str
    process: ProcessPoolExecutor

    def timers(
        self, precision: str, settings: list[Setting], case: Case, calls: list[list]
    ) -> dict[tuple, Timer]:
        """For its best setting."""
        lengths = dict.fromkeys(("min_decoding_length", "max_decoding_length"), case.length)
        options = {"beam_size": case.beam} | (lengths if case.length else {})

        def timer(workers: int, threads: int, size: int) -> Timer:
            model = self.folder, self.device, THEIR_NAMES[precision], workers, threads
            arguments = model, options | {"max_batch_size": size}, calls
            return lambda: self.process.submit(rival.ctranslate2_seconds, *arguments).result()

        own = {(f"CTranslate2 {precision}", each): timer(*each) for each in settings}
        if self.device == "cuda":  # A first run fills its caches.
            median_seconds(own, 1)
        tried = median_seconds(own, 1)
        # On single sentences its threads are at times far slower than one, so both stay in.
        kept = own if len(calls[0]) == 1 else [min(tried, key=tried.__getitem__)]
        return {key: own[key] for key in kept}


@contextmanager
def rival_of(models: Models, device: str) -> Iterator[Rival]:
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
        import_module("fairseq_moe.plugin")
        converter = import_module("ctranslate2").converters.FairseqConverter
        converter(str(models.dense), str(models.data)).convert(folder, force=True)
        yield Rival(folder, device, process)


def speeds(
    ours: dict[str, Engine], theirs: dict[tuple, Timer], calls: list[list]
) -> dict[str, float]:
    """Sentences a second, by name."""
    timers: dict[tuple, Timer] = {
        (name,): partial(rival.seconds, ours[name], calls) for name in ours
    }
    median_seconds(timers, 1)  # They capture their steps.
    seconds = median_seconds(timers | theirs, ROUNDS)
    return {
        name: sum(map(len, calls)) / min(seconds[key] for key in seconds if key[0] == name)
        for name in dict.fromkeys(key[0] for key in seconds)
    }


def _settings(case: Case) -> list[Setting]:
    cores = torch.get_num_threads()
    if case.batch == 1:  # Workers on separate sentences would measure throughput, not latency.
        return [(1, threads, 1) for threads in {1, cores}]
    sizes = {min(rows // case.beam, -(-case.sentences // cores)) for rows in (160, 320, 640)}
    return [*((cores, 1, size) for size in sizes), (1, cores, 320 // case.beam)]


def compare(models: Models, case: Case) -> dict[str, float]:
    sources = sources_of(models)[1][: case.sentences]
    calls = [[source] for source in sources] if case.batch == 1 else [sources]
    ours = {precision: our_engine(models, case, precision, True) for precision in PRECISIONS}
    with rival_of(models, "cpu") as other:
        theirs: dict[tuple, Timer] = {}
        for precision in PRECISIONS:
            theirs |= other.timers(precision, _settings(case), case, calls)
        return speeds(ours, theirs, calls)


def print_comparison(name: str, models: Models, case: Case) -> None:
    found = harness.in_new_process(compare, models, case)
    harness.print_row(
        name,
        *(f"{speed:,.{int(speed < 100)}f}" for speed in found.values()),
        *(f"{found[ours] / found[f'CTranslate2 {theirs}']:.2f}x" for ours, theirs in RATIOS),
    )


def print_header() -> None:
    systems = "fp32", "int8", "CTranslate2 fp32", "CTranslate2 int8"
    harness.print_header("Case", *systems, *map(" / ".join, RATIOS))


def run() -> None:
    print_header()
    with TemporaryDirectory() as folder:
        for case in CASES:
            print_comparison(str(case), random_models(Path(folder), case), case)


def run_trained(models: Models) -> None:
    print_header()
    print_comparison("in batches", models, Case(length=0, sentences=1000))
    print_comparison("single sentences", models, Case(length=0, batch=1, sentences=40))
