"""Runs in CTranslate2's own process, which loads no torch: the two would share their OpenMP."""

import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any


def seconds(engine: Callable[[list], object], calls: list[list]) -> float:
    start = time.perf_counter()
    for call in calls:
        engine(call)
    return time.perf_counter() - start


@cache
def _translator(folder: str, device: str, kind: str, workers: int, threads: int) -> Any:
    sys.modules["torch"] = None
    import ctranslate2

    use = {"inter_threads": workers, "intra_threads": threads}
    return ctranslate2.Translator(folder, device, compute_type=kind, **use)


def ctranslate2_seconds(model: tuple, options: dict[str, int], calls: list[list]) -> float:
    return seconds(partial(_translator(*model).translate_batch, **options), calls)
