"""Repairs of how fairseq reads binarised data and makes batches of it."""

import struct
from pathlib import Path
from typing import Any
from weakref import WeakMethod

import numpy as np
from fairseq.data import data_utils, indexed_dataset
from fairseq.data.iterators import FrozenBatchSampler
from fairseq.tasks import FairseqTask

from fairseq_moe.compat.patching import Function, around, swapped
from fairseq_moe.errors import InputError

MAGIC = b"MMIDIDX\0\0"
# Then come an int32 length for each sentence, and an int64 offset for each.
HEADER = struct.Struct(f"<{len(MAGIC)}sQBQ")


@around(data_utils, "batch_by_size")
def _keep_the_last_batch(batch: Function, indices: Any, *rest: Any) -> list:
    """Main drops it unless its size is a multiple of 8, even when it translates a test set."""
    indices = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, np.int64)
    batches = list(batch(indices, *rest)) if len(indices) else []
    dropped = indices[sum(map(len, batches)) :]
    return [*batches, dropped] if len(dropped) else batches


@around(FairseqTask, "get_batch_iterator")
def _make_the_same_batches_in_any_epoch(
    build: Function,
    task: Any,
    dataset: Any,
    max_tokens: Any,
    max_sentences: Any,
    max_positions: Any,
    ignore_invalid_inputs: bool,
    required_batch_size_multiple: int,
    seed: int,
    *rest: Any,
) -> Any:
    """Main seeds them by the epoch at which a command starts, so a resumed run gets other ones."""
    order = dataset.ordered_indices

    def seeded_order() -> Any:
        with data_utils.numpy_seed(seed):
            return order()

    limits = max_tokens, max_sentences, max_positions, ignore_invalid_inputs
    with swapped(dataset, "ordered_indices", seeded_order):
        return build(task, dataset, *limits, required_batch_size_multiple, seed, *rest)


@around(FrozenBatchSampler, "__init__")
def _let_workers_end_at_once(
    init: Function, sampler: Any, ordered_batches: Function, *rest: Any
) -> None:
    """A loader that dies in a reference cycle has lost its queues, and waits 5 s for each worker."""
    method: Any = WeakMethod(ordered_batches)
    init(sampler, lambda *arguments: method()(*arguments), *rest)


@around(indexed_dataset, "make_dataset")
def _refuse_truncated_files(make: Function, path: str, impl: str, *rest: Any) -> Any:
    index, data = Path(f"{path}.idx"), Path(f"{path}.bin")
    if impl != "raw" and index.is_file() and (damaged := _truncated(index, data)):
        raise InputError(f"{damaged} is missing or truncated; copy or binarise the data again.")
    return make(path, impl, *rest)


def _truncated(index: Path, data: Path) -> Path | None:
    with index.open("rb") as file:
        header = file.read(HEADER.size)
    if not MAGIC.startswith(header[: len(MAGIC)]):
        return None  # One of fairseq's older formats.
    if len(header) < HEADER.size:
        return index
    *_, dtype, count = HEADER.unpack(header)
    if index.stat().st_size < HEADER.size + 12 * count:
        return index
    tokens = np.fromfile(index, np.int32, count, offset=HEADER.size).sum(dtype=np.int64)
    size = tokens * np.dtype(indexed_dataset._code_to_dtype[dtype]).itemsize
    return None if data.is_file() and data.stat().st_size >= size else data
