"""CUDA graphs, the Triton twins, and the tools that run a model."""

import random
from argparse import Namespace

import pytest
import torch
from fairseq.utils import move_to_cuda

from fairseq_moe import Translator
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.search import capacity
from fairseq_moe.tools.prune import prune
from tests.support import twins
from tests.support.commands import divergences
from tests.support.models import batch
from tests.support.searches import (
    assert_same_hypotheses,
    both_searches,
    fast_search,
    fixed,
    hold,
    random_case,
    talkative,
)

pytestmark = pytest.mark.gpu


def on_the_gpu(builts):
    for built in builts:
        built.model.cuda()
    return builts


@pytest.mark.parametrize("dtype", twins.ERRORS)
@pytest.mark.parametrize("check", twins.CHECKS)
@torch.no_grad()
def test_twins(check, dtype):
    for seed in range(6):
        check(random.Random(seed), dtype, "cuda")


@pytest.mark.parametrize("dtype", twins.ERRORS)
@torch.no_grad()
def test_twins_at_real_sizes(dtype):
    twins.check_experts(random.Random(1), dtype, "cuda", [3000])
    for seed, words in enumerate([32_000, 256_206]):
        twins.check_words(random.Random(5 * seed), dtype, "cuda", [words])


@pytest.mark.parametrize("seed", range(24))
def test_random_models_and_options_give_the_hypotheses_of_fairseq(monkeypatch, caplog, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(capacity, "SHORTEST_SOURCE", rng.choice([4, 16]))
    hold(monkeypatch, rng.choice([20, 320]))
    build_all, options, sample, arguments = random_case(rng, seed)
    if seed % 2:  # As the twin that chooses words needs.
        options.temperature, options.no_repeat_ngram_size = 1, 0
    sample, arguments = move_to_cuda(sample), move_to_cuda(arguments)
    eager, expected = both_searches(on_the_gpu(build_all()), options, sample, **arguments)
    assert_same_hypotheses(eager, expected)
    for flags in ("", "--moe-dispatch auto --moe-compile"):
        builts = list(map(fixed, on_the_gpu(build_all(flags))))
        for _ in range(2):  # The second search finds the first one's graphs.
            assert_same_hypotheses(fast_search(builts, options, sample, **arguments), expected)
    assert "does without" not in caplog.text


@pytest.mark.parametrize("flags", ["", "--moe-compile", "--moe-shared-experts 1 --moe-cmr"])
def test_the_encoder_and_the_step_are_graphs(flags):
    built = fixed(*on_the_gpu([talkative(flags, 0, 700)]))
    fast_search([built], Namespace(max_len_b=9), move_to_cuda(batch()))
    ((_, station),) = built.model.shared_searcher.of([built.model])._stepper._kept
    assert station.step.func.replay and station.intake._run.replay


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_translator_agrees_with_the_cpu(prepared, multilingual, caplog, precision):
    lines = (prepared.parent / "test.en").read_text().splitlines()
    expected = Translator(multilingual, device="cpu").translate(lines, "en", "de")
    for compile in (False, True):
        translator = Translator(multilingual, precision, compile=compile)
        pairs = zip(translator.translate(lines, "en", "de"), expected, strict=True)
        assert translator.device.type == "cuda" and sum(a == b for a, b in pairs) > len(lines) / 2
    assert "does without" not in caplog.text


def test_prune_keeps_the_experts_that_it_keeps_on_a_cpu(
    prepared, multilingual, tmp_path, monkeypatch
):
    prune(multilingual, prepared, 2, tmp_path / "gpu.pt", repair_steps=0)
    monkeypatch.setattr(torch.cuda, "is_available", bool)
    prune(multilingual, prepared, 2, tmp_path / "cpu.pt", repair_steps=0)
    weights = (Checkpoint.read(tmp_path / name).weights for name in ("gpu.pt", "cpu.pt"))
    torch.testing.assert_close(*weights)


def test_prune_repairs_as_well_as_on_a_cpu(prepared, multilingual, tmp_path, monkeypatch, capsys):
    """Rounding steers each step of training, so the weights themselves differ."""
    prune(multilingual, prepared, 2, tmp_path / "gpu.pt", repair_steps=60)
    on_gpu = divergences(capsys.readouterr().err)
    monkeypatch.setattr(torch.cuda, "is_available", bool)
    prune(multilingual, prepared, 2, tmp_path / "cpu.pt", repair_steps=60)
    assert on_gpu == pytest.approx(divergences(capsys.readouterr().err), rel=0.3)
    assert len(on_gpu) == 3 and min(on_gpu) < on_gpu[0] / 2
