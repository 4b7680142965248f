"""`Translator` on an MoE model, beside CTranslate2 on its dense twin."""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from fairseq.data import Dictionary
from fairseq.data.data_utils import load_indexed_dataset

from benchmarks import harness
from benchmarks.decoding import Case, Models, random_models
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.loading import load_model
from fairseq_moe.search.requests import Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.search.searcher import Searcher
from fairseq_moe.text.coding import EOS, PAD, UNK
from fairseq_moe.transformer.inference import prepare_for_decoding

CASES = [
    Case(sentences=512),
    Case(sentences=50, batch=1),
    Case("base", sentences=128),
    Case("base", sentences=8, batch=1),
    Case(experts=64, sentences=512),
    Case(beam=1, sentences=2048),
    Case(length=100, sentences=64),
    Case("base", beam=1, sentences=8, batch=1),
    *(
        Case(size, words=words, sentences=sentences, batch=batch)
        for size, words, many in (
            ("tiny", 32_000, 256),
            ("base", 32_000, 128),
            ("base", 256_000, 32),
        )
        for batch, sentences in ((64, many), (1, many // 16))
    ),
]
PRECISIONS = {"fp32": "float32", "int8": "int8"}
Engine = Callable[[list[list[str]]], list[list[str]]]


def _sources(models: Models) -> tuple[Dictionary, list[list[str]]]:
    words = Dictionary.load(str(models.data / "dict.en.txt"))
    dataset = load_indexed_dataset(str(models.data / f"{models.subset}.en-de.en"), words)
    return words, [words.string(sentence).split() for sentence in dataset]


def _speed(engine: Engine, sources: list[list[str]], case: Case, runs: int = 2) -> float:
    """Sentences a second in the best of some runs."""
    calls, seconds = [[source] for source in sources] if case.batch == 1 else [sources], []
    for _ in range(runs):
        start = time.perf_counter()
        for call in calls:
            engine(call)
        seconds.append(time.perf_counter() - start)
    return len(sources) / min(seconds)


def our_engine(models: Models, case: Case, precision: str, compile: bool) -> Engine:
    """`Translator` without its tokeniser, since CTranslate2 has none, and with a fixed length."""
    words = _sources(models)[0]
    model = load_model(Checkpoint.read(models.moe), torch.device("cpu"), torch.float32)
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


def ours(models: Models, case: Case, precision: str, compile: bool) -> float:
    return _speed(our_engine(models, case, precision, compile), _sources(models)[1], case, 3)


def ctranslate2(models: Models, case: Case) -> dict[str, float]:
    """By precision, with its best use of the cores and its best size of a batch."""
    library, cores = import_module("ctranslate2"), torch.get_num_threads()
    import_module("fairseq_moe.plugin")
    sources, speeds = _sources(models)[1], {}
    lengths = dict.fromkeys(("min_decoding_length", "max_decoding_length"), case.length)
    options = {"beam_size": case.beam} | (lengths if case.length else {"length_penalty": 1})
    # Workers on separate sentences would measure throughput where one sentence measures latency.
    settings = [(1, threads, 1) for threads in {1, cores}]
    if case.batch > 1:
        sizes = [size for size in (16, 32, 64, 128, 256) if size * case.beam <= 640]
        settings = [(cores, 1, size) for size in sizes if size * cores <= len(sources)]
        settings += [(1, cores, size) for size in sizes[-3::2]]
    with TemporaryDirectory() as folder:
        converter = library.converters.FairseqConverter(str(models.dense), str(models.data))
        converter.convert(folder, force=True)

        def engine(kind: str, workers: int, threads: int, size: int) -> Engine:
            use = {"inter_threads": workers, "intra_threads": threads}
            translator = library.Translator(folder, compute_type=kind, **use)
            return partial(translator.translate_batch, max_batch_size=size, **options)

        for precision, kind in PRECISIONS.items():
            tried = {each: _speed(engine(kind, *each), sources, case, 1) for each in settings}
            best = max(tried, key=tried.__getitem__)
            speeds[precision] = max(tried[best], _speed(engine(kind, *best), sources, case, 3))
    return speeds


def print_comparison(name: str, models: Models, case: Case) -> None:
    theirs = harness.in_new_process(ctranslate2, models, case)
    eager = harness.in_new_process(ours, models, case, "fp32", False)
    compiled = {each: harness.in_new_process(ours, models, case, each, True) for each in PRECISIONS}
    speeds = eager, *compiled.values(), *theirs.values()
    ratios = (
        *(compiled[each] / theirs[each] for each in PRECISIONS),
        compiled["int8"] / theirs["fp32"],
    )
    harness.print_row(
        name, *(f"{x:,.{int(x < 100)}f}" for x in speeds), *(f"{x:.2f}x" for x in ratios)
    )


def print_header() -> None:
    systems = "not compiled", "fp32", "int8", "CTranslate2 fp32", "CTranslate2 int8"
    harness.print_header("Case", *systems, "fp32 / fp32", "int8 / int8", "int8 / fp32")


def run() -> None:
    print_header()
    with TemporaryDirectory() as folder:
        for case in CASES:
            print_comparison(str(case), random_models(Path(folder), case), case)


def run_trained(models: Models) -> None:
    print_header()
    print_comparison("in batches", models, Case(length=0))
    print_comparison("single sentences", models, Case(length=0, batch=1))
