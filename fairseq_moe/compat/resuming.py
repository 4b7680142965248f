"""Lets fairseq 0.12.2 resume after a kill, on torch 2.6 and later, and at another world size."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator, ShardedIterator
from fairseq.distributed import utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import SettingError


@around(PathManager, "copy")
def _copy_atomically(copy: Function, source: str, target: str, overwrite: bool = False) -> Any:
    """fairseq writes one checkpoint atomically, then copies it over checkpoint_last.pt in place."""
    if not (overwrite and PathManager.supports_rename(target)):
        return copy(source, target, overwrite)
    result = copy(source, f"{target}.tmp", overwrite)
    Path(f"{target}.tmp").replace(target)
    return result


@around(Trainer, "load_checkpoint")
def _load_on_every_rank(
    load: Function, trainer: Any, filename: str, *args: Any, **kwargs: Any
) -> Any:
    """fairseq's broadcast fails under `weights_only`, and needs the file on every rank anyway."""
    if trainer.data_parallel_world_size > 1:
        trainer.cfg.checkpoint.load_checkpoint_on_all_dp_ranks = True
        size = Path(filename).stat().st_size if Path(filename).is_file() else None
        if len(set(utils.all_gather_list(size, trainer.data_parallel_process_group))) > 1:
            raise SettingError(
                f"{filename} is not the same on every rank; put --save-dir on a shared disk."
            )
    return load(trainer, filename, *args, **kwargs)


@around(Trainer, "load_checkpoint")
def _start_a_missing_ema(load: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """fairseq means to start it from the model's weights, but has deleted them by then."""
    read = checkpoint_utils.load_checkpoint_to_cpu

    def read_with_ema(*inputs: Any, **options: Any) -> dict:
        state = read(*inputs, **options)
        if trainer.cfg.ema.store_ema:
            state["extra_state"].setdefault("ema", state["model"])
        return state

    with patch.object(checkpoint_utils, "load_checkpoint_to_cpu", read_with_ema):
        return load(trainer, *args, **kwargs)


# fairseq saves how many batches each rank has read. We save the total. To resume from a total
# that the ranks do not divide, empty batches go before the epoch's first, among those skipped.


def _leading_gap(iterator: Any, epoch: int) -> int:
    return getattr(iterator, "leading_gaps", {}).get(epoch, 0)


@around(EpochBatchIterator, "state_dict")
def _save_the_total(state_dict: Function, iterator: Any) -> dict:
    state = state_dict(iterator)
    total = state["iterations_in_epoch"] * iterator.num_shards - _leading_gap(
        iterator, state["epoch"]
    )
    return state | {"batches_read": total}


@around(EpochBatchIterator, "load_state_dict")
def _rescale_the_offset(load: Function, iterator: Any, state: dict) -> None:
    if total := state.get("batches_read"):
        gap = -total % iterator.num_shards
        iterator.leading_gaps = {state["epoch"]: gap}
        state = state | {"iterations_in_epoch": (total + gap) // iterator.num_shards}
    load(iterator, state)


@around(EpochBatchIterator, "ordered_batches")
def _insert_the_gap(order: Function, iterator: Any, epoch: int, *args: Any) -> list:
    if not (gap := _leading_gap(iterator, epoch)):
        return order(iterator, epoch, *args)
    with patch.multiple(iterator, num_shards=1, shard_id=0):
        batches = [[]] * gap + order(iterator, epoch, *args)
    return list(ShardedIterator(batches, iterator.num_shards, iterator.shard_id, fill_value=[]))
