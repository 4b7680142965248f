"""Batches, on either fairseq. Main's faults are played back, so that PyPI's guards them too."""

import gc
import shutil
import weakref

import numpy as np
import pytest
from fairseq.data import LanguagePairDataset, data_utils
from omegaconf import OmegaConf

from fairseq_moe.compat import batching, torchrun
from tests.support.commands import error_of, generate, refusal, train
from tests.support.models import build, sentences


def dataset_and_task(count=43):
    task, lines = build().task, [pair["source"] for pair in sentences(count)]
    return LanguagePairDataset(lines, list(map(len, lines)), task.source_dictionary), task


@pytest.mark.parametrize("count", [1, 40, 43])
def test_no_sentence_is_dropped_from_a_last_uneven_batch(count):
    def as_on_main(indices, *_):
        return [indices[start : start + 8] for start in range(0, len(indices) - 7, 8)]

    played_back = batching._keep_the_last_batch.wrapper(as_on_main, iter(range(count)))
    real = data_utils.batch_by_size(np.arange(count), lambda _: 1, None, None, 8, 8)
    assert np.concatenate(played_back).tolist() == np.concatenate(real).tolist() == [*range(count)]


def test_batches_do_not_depend_on_the_epoch_at_which_a_run_starts():
    dataset, task = dataset_and_task()
    with data_utils.numpy_seed(5):
        expected = dataset.ordered_indices().tolist()

    def as_on_main(task, dataset, *_):
        with data_utils.numpy_seed(5 + 3):
            return dataset.ordered_indices().tolist()

    repair = batching._make_the_same_batches_in_any_epoch.wrapper
    assert repair(as_on_main, task, dataset, None, 4, None, False, 1, 5) == expected
    real = task.get_batch_iterator(dataset, max_sentences=4, seed=5, epoch=3)
    assert np.concatenate(real.frozen_batches).tolist() == expected


def test_torchrun_joins_the_ranks_with_no_gpu(monkeypatch):
    for name in torchrun.VARIABLES:
        monkeypatch.setenv(name, "2")
    settings = {"distributed_init_method": None, "tpu": False, "pipeline_model_parallel": False}
    cfg = OmegaConf.create(settings | {"distributed_world_size": 1})
    torchrun._join_the_other_ranks.wrapper(lambda *_: 1 / 0, cfg)
    assert (cfg.distributed_init_method, cfg.distributed_world_size) == ("env://", 2)
    assert (cfg.distributed_rank, cfg.distributed_no_spawn) == (2, True)


def test_an_old_loader_is_freed_at_once_and_not_during_a_later_save():
    dataset, task = dataset_and_task()
    gc.disable()
    try:
        batches = task.get_batch_iterator(dataset, max_sentences=4, disable_iterator_cache=True)
        assert len(list(batches.next_epoch_itr())) == 11
        loader = weakref.ref(batches.dataloader)
        del batches
        assert loader() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("suffix", "size"), [("bin", 0), ("bin", 99), ("idx", 3), ("idx", 99)])
def test_a_truncated_file_is_named(data, trained, tmp_path, suffix, size):
    folder = shutil.copytree(data, tmp_path / "bin")
    path = folder / f"valid.en-de.de.{suffix}"
    path.write_bytes(path.read_bytes()[:size])
    message = f"{path} is missing or truncated"
    assert message in refusal(f"report {trained} --data {folder} --output", tmp_path / "page")
    assert message in error_of(generate(folder, trained, "--gen-subset valid", check=False))
    assert message in error_of(train(folder, tmp_path, "", check=False))
