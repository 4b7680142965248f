"""One thread's search. It keeps the places full: a finished sentence's goes to the next."""

from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from fairseq_moe.search.capacity import shape_for
from fairseq_moe.search.finished import Found, Trails
from fairseq_moe.search.places import FREE, Sentences, Shape
from fairseq_moe.search.requests import Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.search.stepping import Station, Stepper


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
        self._finished: list[Trails] = []

    def search(self, requests: list[Request]) -> None:
        """They come by the length of their sources."""
        for one, alike in groupby(requests, lambda request: shape_for(request, self._rules)):
            group = list(alike)
            shape = self._stepper.fitted(self._rules, one._replace(places=len(group)))
            batches = (group[n : n + shape.places] for n in range(0, len(group), shape.places))
            with self._stepper.station(self._rules, shape, self._threads) as station:
                self._run(station, map(station.intake, batches))
        self._deliver_finished()

    def _deliver_finished(self) -> None:
        while self._finished:
            self._deliver(self._finished.pop(0).hypotheses(self._rules, self._wanted))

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
            longer = shape._replace(places=count, length=2 * shape.length)
            longer = self._stepper.fitted(self._rules, longer)
            with self._stepper.station(self._rules, longer, self._threads) as station:
                self._run(station, (outgrown.pop() for _ in range(len(outgrown))))

    def _advance(self, station: Station, refill: bool) -> list[Sentences]:
        """Step until enough places are free, and return the sentences that have no position left."""
        places, capacity = station.places, self._stepper.capacity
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
            self._deliver_finished()  # While a GPU takes those steps.
        finished, full = (occupied & ~active).nonzero()[0], (active & (steps == last)).nonzero()[0]
        if len(finished):
            self._finished.append(places.take_finished(finished, steps))
        return [places.take_unfinished(full)] if len(full) else []
