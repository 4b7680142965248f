"""One thread's search. It keeps the places full: a finished sentence's goes to the next."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fairseq_moe.search.finished import Found
from fairseq_moe.search.places import FREE, Sentences, Shape
from fairseq_moe.search.requests import Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.search.stepping import Station, Stepper


class Capacity(NamedTuple):
    hypotheses: int
    slots: int
    """Hypotheses times positions."""
    steps_between_reads: int
    last_steps_between_reads: int
    """When no sentence waits for a place."""


CPU, GPU = Capacity(640, 24_000, 1, 1), Capacity(2560, 128_000, 4, 4)
NATIVE = Capacity(320, 24_000, 2, 24)  # Its idle places cost nothing.
MOST_LOGITS = 2**27
SHORTEST_SOURCE = 32


def capacity_of(stepper: Stepper) -> Capacity:
    return GPU if stepper.device.type != "cpu" else NATIVE if stepper.is_native else CPU


def _rounded_up(count: int) -> int:
    """To a power of two, since each shape is captured on its own."""
    return 1 << (count - 1).bit_length()


def _source_length(request: Request) -> int:
    return len(request.source) and max(SHORTEST_SOURCE, _rounded_up(len(request.source)))


class Worker:
    def __init__(
        self,
        stepper: Stepper,
        threads: int,
        rules: Rules,
        wanted: int,
        deliver: Callable[[Found], None],
    ) -> None:
        """`deliver` gets each sentence's `wanted` best hypotheses as it finishes."""
        self._stepper, self._rules, self._wanted, self._deliver = stepper, rules, wanted, deliver
        self._threads = threads
        self._capacity = capacity_of(stepper)

    def search(self, requests: list[Request]) -> None:
        """They come by the length of their sources."""
        for source_length, alike in groupby(requests, _source_length):
            group = list(alike)
            likely = max(source_length, SHORTEST_SOURCE) * 3 // 2
            prefix_length = len(group[0].prefix)
            length = max(likely, self._rules.min_length + 2, prefix_length + 2)
            shape = self._fitted(Shape(len(group), length, source_length, prefix_length))
            batches = (group[n : n + shape.places] for n in range(0, len(group), shape.places))
            with self._stepper.station(self._rules, shape, self._threads) as station:
                self._run(station, map(station.intake, batches))

    def _fitted(self, shape: Shape) -> Shape:
        capacity, words = self._capacity, self._stepper.models[0].config.output_size
        rows = min(capacity.hypotheses, capacity.slots // shape.length, MOST_LOGITS // words)
        return shape._replace(
            places=min(max(1, rows // self._rules.beam), _rounded_up(shape.places))
        )

    def _run(self, station: Station, arrivals: Iterator[Sentences]) -> None:
        """Sentences that outgrow the shape go on in a longer one, so that they slow no others."""
        places, waiting, taken = station.places, next(arrivals, None), 0
        outgrown: list[Sentences] = []
        while waiting or (places.labels != FREE).any():
            while waiting and (places.labels == FREE).any():
                taken += places.admit(waiting, taken)
                if taken == len(waiting.labels):
                    waiting, taken = next(arrivals, None), 0
            outgrown += self._advance(station, refill=waiting is not None)
            if sum(len(each.labels) for each in outgrown) > places.shape.places:
                self._go_on(outgrown, places.shape)
        self._go_on(outgrown, places.shape)

    def _go_on(self, outgrown: list[Sentences], shape: Shape) -> None:
        if count := sum(len(each.labels) for each in outgrown):
            longer = self._fitted(shape._replace(places=count, length=2 * shape.length))
            with self._stepper.station(self._rules, longer, self._threads) as station:
                self._run(station, (outgrown.pop() for _ in range(len(outgrown))))

    def _advance(self, station: Station, refill: bool) -> list[Sentences]:
        """Step until enough places are free, and return the sentences that have no position left."""
        places, capacity = station.places, self._capacity
        at_once = capacity.steps_between_reads if refill else capacity.last_steps_between_reads
        occupied, last = places.labels != FREE, places.shape.length - 1
        fewest = np.count_nonzero(occupied) * (0.8 if refill else 0.5)
        while True:
            room, steps = places.progress()
            active = room > 0
            left = last - int((steps * active).max())
            if np.count_nonzero(active) <= fewest or not left:
                break
            station.step(min(left, at_once))
        finished, full = (occupied & ~active).nonzero()[0], (active & (steps == last)).nonzero()[0]
        self._deliver(places.take_finished(finished, steps, self._wanted))
        return [places.take_unfinished(full)] if len(full) else []
