"""Shares a search among workers: threads that read one copy of the weights."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from threading import Event, Lock
from typing import Any

import torch

from fairseq_moe.kernels.decoding_weights import stamp
from fairseq_moe.kernels.threads import limit_this_thread
from fairseq_moe.search.finished import Found
from fairseq_moe.search.requests import Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.search.stepping import Stepper
from fairseq_moe.search.worker import Worker, capacity_of
from fairseq_moe.transformer.model import Transformer

CACHE_BYTES = 2**32  # For the full places of all workers, unless the user says how many.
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
        ordered = sorted(requests, key=lambda request: -len(request.source))
        cores = torch.get_num_threads()
        workers = self._worker_count(cores, len(requests), rules.beam)
        threads, stepper = max(1, cores // workers), self._stepper
        stepper.kept_slots = max(stepper.kept_slots, 2 * workers * capacity_of(stepper).slots)
        stopped, turn = Event(), Lock()

        def deliver_in_turn(found: Found) -> None:
            if stopped.is_set():
                raise CancelledError
            with turn:
                deliver(found)

        def work(share: list[Request]) -> None:
            with torch.inference_mode(), stepper.running(threads):
                Worker(stepper, threads, rules, wanted, deliver_in_turn).search(share)

        if workers == 1:
            work(ordered)
            return
        with ThreadPoolExecutor(
            workers, "fairseq-moe-worker", limit_this_thread, (threads,)
        ) as pool:
            try:
                shares = [pool.submit(work, ordered[first::workers]) for first in range(workers)]
                for share in wait(shares, return_when=FIRST_EXCEPTION).done:
                    share.result()
            finally:
                stopped.set()

    def _worker_count(self, cores: int, sentences: int, beam: int) -> int:
        stepper = self._stepper
        if stepper.device.type != "cpu" or not stepper.is_fixed:
            return 1
        if self._workers:
            return max(1, min(self._workers, sentences))
        if not stepper.is_native:  # Its steps are mostly Python, which runs one thread at a time.
            return 1
        sizes = [model.config.decoder for model in stepper.models]
        slot_bytes = sum(2 * 4 * each.layer_count * each.model_dim for each in sizes)
        affordable = max(2, CACHE_BYTES // (slot_bytes * capacity_of(stepper).slots))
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
