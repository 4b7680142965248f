"""Shares a search among workers: threads that read one copy of the weights."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from threading import Lock
from typing import Any

import torch

from fairseq_moe.errors import InputError
from fairseq_moe.kernels.decoding_weights import stamp
from fairseq_moe.kernels.threads import run_all
from fairseq_moe.search.finished import Found
from fairseq_moe.search.places import Shape
from fairseq_moe.search.requests import Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.search.stepping import Stepper
from fairseq_moe.search.worker import Worker
from fairseq_moe.transformer.model import Transformer

KEPT_BYTES = 2**33  # For the places of all workers, unless the user says how many.
FULL = Shape(
    places=2**12, length=48, source_length=32
)  # For ordinary sentences, before it is fitted.
FEWEST_HYPOTHESES = 40  # Of a worker. With fewer, the cores do better to share each product.


class Searcher:
    """Several threads may call one."""

    def __init__(
        self,
        models: Sequence[Transformer],
        is_fixed: bool,
        compile: bool = False,
        workers: int | None = None,
    ) -> None:
        """`is_fixed` promises that the weights stay as they are."""
        self._stepper, self._workers = Stepper(models, is_fixed, compile), workers

    def search(
        self, requests: list[Request], rules: Rules, wanted: int, deliver: Callable[[Found], None]
    ) -> None:
        """`deliver` gets each sentence's `wanted` best hypotheses, from one thread at a time."""
        stepper, cores = self._stepper, torch.get_num_threads()
        words = min(model.config.output_size for model in stepper.models)
        if any(not 0 <= word < words for request in requests for word in request.prefix):
            raise InputError("a prefix has a word that the model cannot write; shorten the prefix.")
        ordered = sorted(requests, key=lambda request: -len(request.source))
        each_keeps = 2 * stepper.bytes_of(rules, stepper.fitted(rules, FULL))
        workers = self._worker_count(cores, len(requests), rules.beam, KEPT_BYTES // each_keeps)
        stepper.kept_bytes = max(stepper.kept_bytes, workers * each_keeps)
        threads, turn = max(1, cores // workers), Lock()
        errors: list[BaseException] = []

        def deliver_in_turn(found: Found) -> None:
            with turn:
                if errors:
                    raise CancelledError
                deliver(found)

        def work(share: list[Request]) -> None:
            with torch.inference_mode(), stepper.running(threads):
                Worker(stepper, threads, rules, wanted, deliver_in_turn).search(share)

        if workers == 1:
            work(ordered)
        else:
            run_all([partial(work, ordered[n::workers]) for n in range(workers)], threads, errors)

    def _worker_count(self, cores: int, sentences: int, beam: int, affordable: int) -> int:
        if self._workers:
            return max(1, min(self._workers, sentences))
        if (
            not self._stepper.is_native
        ):  # A GPU, or steps in Python, which runs one thread at a time.
            return 1
        return max(1, min(cores, affordable, sentences, sentences * beam // FEWEST_HYPOTHESES))


class SharedSearcher:
    """Keeps what a searcher has captured, for as long as its models stay the same."""

    def __init__(self) -> None:
        self._latest: tuple[list, Searcher] | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return SharedSearcher, ()  # Nothing that is captured can be copied or pickled.

    def of(self, models: Sequence[Transformer]) -> Searcher:
        stamps: list[Any] = [stamp(weight) for model in models for weight in model.parameters()]
        if self._latest is None or self._latest[0] != stamps:
            compile = all(model.config.compile for model in models)
            self._latest = stamps, Searcher(models, is_fixed=True, compile=compile)
        return self._latest[1]
