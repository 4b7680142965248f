"""Lets fairseq 0.12.2 resume after a kill, on torch 2.6 and later, and at another world size."""

from copy import copy
from pathlib import Path
from typing import Any

from fairseq.data.iterators import EpochBatchIterator, ShardedIterator
from fairseq.distributed import utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.compat.safe_loading import editing
from fairseq_moe.errors import SettingError


@around(PathManager, "copy")
def _copy_atomically(copy_file: Function, src_path: str, dst_path: str, overwrite: bool) -> Any:
    """fairseq writes one checkpoint atomically, then copies it over checkpoint_last.pt in place."""
    if not (overwrite and PathManager.supports_rename(dst_path)):
        return copy_file(src_path, dst_path, overwrite)
    result = copy_file(src_path, f"{dst_path}.tmp", overwrite)
    Path(f"{dst_path}.tmp").replace(dst_path)
    return result


@around(Trainer, "load_checkpoint")
def _load_on_every_rank(load: Function, trainer: Any, filename: str, *rest: Any) -> Any:
    """fairseq's broadcast fails under `weights_only`, and needs the file on every rank anyway."""
    if trainer.data_parallel_world_size > 1:
        trainer.cfg.checkpoint.load_checkpoint_on_all_dp_ranks = True
        path = Path(filename)
        own = path.name, path.stat().st_size if path.is_file() else None
        files = set(utils.all_gather_list(own, trainer.data_parallel_process_group))
        # Under FSDP's --use-sharded-state each rank has a file of its own, with its own name.
        if len(files) > len(dict(files)) or len({size is None for _, size in files}) > 1:
            raise SettingError(
                f"{filename} is not the same on every rank; put --save-dir on a shared disk."
            )
    return load(trainer, filename, *rest)


@around(Trainer, "load_checkpoint")
def _start_a_missing_ema(load: Function, trainer: Any, *rest: Any) -> Any:
    """fairseq means to start it from the model's weights, but has deleted them by then."""

    def add_ema(state: dict) -> None:
        if trainer.cfg.ema.store_ema:
            state["extra_state"].setdefault("ema", state["model"])

    with editing(add_ema):
        return load(trainer, *rest)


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
def _rescale_the_offset(load: Function, iterator: Any, state_dict: dict) -> None:
    if total := state_dict.get("batches_read"):
        gap = -total % iterator.num_shards
        iterator.leading_gaps = {state_dict["epoch"]: gap}
        state_dict = state_dict | {"iterations_in_epoch": (total + gap) // iterator.num_shards}
    load(iterator, state_dict)


@around(EpochBatchIterator, "ordered_batches")
def _insert_the_gap(order: Function, iterator: Any, epoch: int, *rest: Any) -> list:
    if not (gap := _leading_gap(iterator, epoch)):
        return order(iterator, epoch, *rest)
    unsharded = copy(iterator)
    unsharded.num_shards, unsharded.shard_id = 1, 0
    batches = [[]] * gap + order(unsharded, epoch, *rest)
    return list(ShardedIterator(batches, iterator.num_shards, iterator.shard_id, fill_value=[]))
