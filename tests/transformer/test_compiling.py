"""`--moe-compile`. Most cases skip the generation of code, which takes a minute for each model."""

import random
from functools import partial

import pytest
import torch
from fairseq.trainer import Trainer
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels import hardware, product
from fairseq_moe.transformer.compiling import compiled
from tests.support.commands import LM_ARCH, generate, train
from tests.support.models import batch, build, config, loss_and_gradients, sentences

ONE_KIND = f"{LM_ARCH} --moe-freq 1"
SHORT = "--max-update 6 --dropout 0.1 --moe-freq 1 --decoder-layers 1 --encoder-layers 1"


@pytest.fixture
def graphs(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    compile = partial(torch.compile, backend=counter)
    monkeypatch.setattr(torch, "compile", lambda run, options, **others: compile(run, **others))
    yield counter
    compiled.cache_clear()
    torch.compiler.reset()


def assert_as_without(flags, samples, dtype=torch.float32, tolerance=1e-4):
    plain, captured = build(flags), build(f"{flags} --moe-compile")
    plain.model.to(dtype), captured.model.to(dtype)
    for sample in samples:
        results = (loss_and_gradients(built, sample) for built in (captured, plain))
        assert_close(*results, atol=tolerance, rtol=tolerance)


def test_each_kind_of_layer_is_compiled_once_for_all_shapes(graphs):
    rng = random.Random(0)
    # All sizes equal; then no padding, one sentence, and sizes on both sides of each threshold.
    shapes = [(2, 2), (32, 2), (1, 9), (3, 150)]
    shapes += [(rng.randint(2, 40), rng.randint(3, 60)) for _ in range(8)]
    samples = [batch(sentences(count, count, longest)) for count, longest in shapes]
    assert_as_without("--dropout 0.1 --encoder-layers 4 --decoder-layers 4", samples)
    assert graphs.frame_count == 4


@pytest.mark.parametrize(
    "flags",
    [
        f"{ONE_KIND} --moe-router cosine --moe-balance-loss load_importance --moe-shared-experts 1",
        f"{ONE_KIND} --moe-router hash --moe-capacity-factor 1 --moe-cmr --moe-fom 0.1",
        f"{ONE_KIND} --moe-router balanced --moe-eom 0.1 --moe-second-expert-policy random",
        f"{ONE_KIND} --moe-router sigmoid --moe-expert-groups 2 --activation-fn swiglu",
        f"{ONE_KIND} --checkpoint-activations --attention-dropout 0.1 --activation-dropout 0.1",
        "--moe-freq 1 --moe-route-by sentence --moe-bias-update-rate 0.1 --moe-balance-scope update",
    ],
)
def test_other_methods(graphs, flags):
    assert_as_without(flags, [batch(sentences(5 + n, n, 9 + n)) for n in range(3)])
    assert graphs.frame_count == (1 if LM_ARCH in flags else 2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.05)])
def test_products_on_our_own_kernels(graphs, monkeypatch, dtype, tolerance):
    monkeypatch.setattr(hardware, "ONEDNN_BEATS_BLAS", True)
    monkeypatch.setattr(product, "SMALL", 2**16)  # Between the two batches.
    assert_as_without(ONE_KIND, [batch(), batch(sentences(20, 1, 20))], dtype, tolerance)
    assert graphs.frame_count == 1


def test_under_autocast_the_router_s_gradient_stays_in_fp32(graphs):
    built, sample = build(f"{ONE_KIND} --moe-compile"), batch()
    with torch.autocast("cpu", torch.float16):
        loss = built.criterion(built.model, sample | {"net_input": built.inputs(sample)})[0]
    loss.backward()
    gradient = built.model.decoder.layers[0].moe_layer.router.weight.grad
    assert (gradient != gradient.half()).float().mean() > 0.9


def test_flattened_weights_are_refused():
    flags = "--moe-compile --ddp-backend fully_sharded"
    built = build(flags)
    with pytest.raises(SettingError, match="--moe-compile does not work with --ddp-backend"):
        Trainer(config(flags), built.task, built.model, built.criterion)


@pytest.mark.parametrize("hopper", [False, True])
def test_a_gpu_s_kernels_are_captured(graphs, monkeypatch, hopper):
    monkeypatch.setattr(hardware, "fuses_grouped_mm", lambda device: hopper)
    built = build(f"{ONE_KIND} --moe-compile --dropout 0.1")
    built.model.to("meta", torch.bfloat16)
    for count in (5, 12):
        sample = tree_map_only(torch.Tensor, lambda x: x.to("meta"), batch(sentences(count)))
        assert all(grad.is_meta for grad in loss_and_gradients(built, sample)[1].values())
    (graph,) = graphs.graphs
    assert ("_grouped_mm" if hopper else "grouped_triton") in graph.print_readable(False)


@pytest.mark.parametrize("flags", ["--moe-dispatch einsum", "--moe-router expert_choice"])
def test_what_needs_sizes_on_the_host_is_refused(flags):
    with pytest.raises(SettingError, match=f"--moe-compile does not work with {flags}"):
        built = build(flags := f"--moe-compile --decoder-moe-freq 0 {flags}")
        Trainer(config(flags), built.task, built.model, built.criterion)


def test_the_command_gives_the_same_losses_and_a_plain_checkpoint(data, tmp_path):
    flags = f"{SHORT} --encoder-moe-freq 0"
    plain = train(data, tmp_path / "plain", flags).series()
    assert train(data, tmp_path, f"{flags} --moe-compile").series() == pytest.approx(
        plain, abs=2e-3
    )
    checkpoint = tmp_path / "checkpoint_last.pt"
    assert not torch.load(checkpoint)["cfg"]["model"].moe_compile
    assert len(generate(data, checkpoint).translations) == 40
