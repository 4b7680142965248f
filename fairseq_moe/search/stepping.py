"""How these models take a step on their device, and the places that are kept for the next search."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels.capturing import Captured, Replay, as_graph, as_tape
from fairseq_moe.search import capacity
from fairseq_moe.search.capacity import Capacity
from fairseq_moe.search.places import Places, Shape
from fairseq_moe.search.requests import Intake
from fairseq_moe.search.rules import Rules
from fairseq_moe.transformer.inference import linear_maps
from fairseq_moe.transformer.model import Transformer

FEWEST_BYTES = 2**24  # What a small station counts as, since it holds its capture too.


class Station(NamedTuple):
    """All that a worker needs for one shape."""

    intake: Intake
    places: Places
    step: Replay


class Stepper:
    def __init__(self, models: Sequence[Transformer], is_fixed: bool, compile: bool) -> None:
        """Only weights that are fixed can be compiled or captured."""
        weight = models[0].decoder.embed_tokens.weight
        self.models, self.device, self.is_fixed = models, weight.device, is_fixed
        self._compiles, self.is_native = compile, compile and weight.is_cpu
        self._captures = self.is_native or (is_fixed and weight.is_cuda)
        self._kept: list[tuple[Any, Station]] = []
        self._lock = Lock()
        self.kept_bytes = 0
        """The most that stations may hold while they wait for another search."""
        for model in models if self.is_native else ():
            if model.decoder.embed_tokens.weight.dtype != torch.float32:
                raise SettingError(
                    "compiled decoding on a CPU runs in fp32 or int8; choose one, or do not compile."
                )
            for module in linear_maps(model):  # A tape must not record their making.
                module.for_decoding.of(module.weight)  # type: ignore[union-attr]

    @property
    def capacity(self) -> Capacity:
        if self.device.type != "cpu":
            return capacity.GPU
        return capacity.NATIVE if self.is_native else capacity.CPU

    def fitted(self, rules: Rules, shape: Shape) -> Shape:
        return capacity.fitted(self.models, rules.beam, shape, self.capacity)

    def bytes_of(self, rules: Rules, shape: Shape) -> int:
        return max(FEWEST_BYTES, capacity.bytes_of(self.models, rules.beam, shape))

    def running(self, threads: int) -> AbstractContextManager:
        if not self.is_native:
            return nullcontext()
        return import_module("fairseq_moe.kernels.native.launching").natively(threads)

    @contextmanager
    def station(self, rules: Rules, shape: Shape, threads: int) -> Iterator[Station]:
        """The caller has it to itself, and leaves its places free."""
        key = rules, shape, threads
        with self._lock:
            index = next((n for n, (other, _) in enumerate(self._kept) if other == key), None)
            kept = None if index is None else self._kept.pop(index)[1]
            if kept is None:
                self._keep_at_most(self.kept_bytes - self.bytes_of(rules, shape))
        station = kept or self._new_station(rules, shape)
        yield station
        with self._lock:
            self._kept.insert(0, (key, station))
            self._keep_at_most(self.kept_bytes)

    def _keep_at_most(self, limit: int) -> None:
        """Those that have waited longest go first."""
        while self._kept and sum(self.bytes_of(*key[:2]) for key, _ in self._kept) > limit:
            self._kept.pop()

    def _new_station(self, rules: Rules, shape: Shape) -> Station:
        places = Places(self.models, rules, shape)
        step = places.step
        reads_for_free = self.device.type == "cpu" and not self._captures
        if reads_for_free and shape.places > 1:  # One place has little to leave out.
            step = places.trimmed_step
        intake = Intake(self.models, rules, shape, self._capturing if self._captures else None)
        capture = self._capturing(places.beams.tensors(), places.beams.idle)
        return Station(intake, places, partial(capture, step))

    def _capturing(self, state: list[Tensor], idle: Tensor) -> Captured:
        """For a step that changes `state`, and may skip the rows that are `idle`."""
        if self.is_native:
            return Captured(partial(as_tape, idle=idle.flatten()))
        graph = partial(as_graph, state=state, fuses=self._compiles)
        return Captured(graph if self._captures else None)
