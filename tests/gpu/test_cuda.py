"""What only a GPU can show."""

import shlex
import subprocess
import sys
import warnings
from argparse import Namespace

import pytest
import torch
from fairseq.utils import move_to_cuda

from fairseq_moe import MoEConfig, MoELayer, balance_loss
from fairseq_moe.kernels import hardware
from fairseq_moe.kernels.vocabulary_loss import vocabulary_loss
from tests.support.commands import generate, train, training_flags
from tests.support.grouped import check_backend, check_layer
from tests.support.models import batch, build, loss_and_gradients
from tests.support.searches import (
    assert_same_hypotheses,
    both_searches,
    talkative,
)

pytestmark = pytest.mark.gpu
SHORT = (
    "--max-update 8 --dropout 0 --disable-validation --fp16-init-scale 4 --distributed-world-size 1"
)
FUSED = [("triton", torch.float16), ("triton", torch.bfloat16), ("auto", torch.bfloat16)]


@pytest.fixture
def fused(kernel):
    if kernel == "auto" and not hardware.fuses_grouped_mm(torch.device("cuda")):
        pytest.skip("grouped_mm is not fused on this GPU")
    # Freed at once, so that unwritten memory, in the pools for small and large blocks, is NaN.
    sizes = [2**17] * 64 + [2**26]
    [torch.full((size,), -1, dtype=torch.int16, device="cuda") for size in sizes]


@pytest.fixture(scope="module")
def on_the_cpu(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("cpu"), f"{SHORT} --cpu").series()


@pytest.mark.parametrize(("kernel", "dtype"), FUSED)
def test_kernels(fused, kernel, dtype):
    backend, sizes = ("grouped_mm", (24, 40)) if kernel == "auto" else ("triton", (77, 131))
    check_backend(backend, dtype, "cuda", *sizes)
    check_backend(backend, dtype, "cuda", 512, 2048, [700, 0, 129, 1500])
    check_layer(dtype, "cuda", kernel=kernel)


@pytest.mark.parametrize(("kernel", "dtype"), FUSED)
def test_no_sync_in_a_fused_layer_or_a_decoding_step(fused, kernel, dtype):
    layer = MoELayer(64, 128, MoEConfig(kernel=kernel)).to("cuda", dtype)
    tokens, sample = torch.randn(99, 64, device="cuda", dtype=dtype), move_to_cuda(batch())
    built = build(f"--moe-kernel {kernel}")
    models = [built.model.to("cuda", dtype)]

    def train_layer():
        output, routing = layer(tokens)
        (output.sum() + balance_loss(routing)).backward()

    def decode(steps):
        built.task.build_generator(models, Namespace(min_len=steps, max_len_b=steps)).generate(
            models, sample
        )

    def syncs(action, *arguments):
        action(*arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            action(*arguments)
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)

    assert syncs(train_layer) == 0
    assert syncs(decode, 15) - syncs(decode, 7) == 4  # Two reads after every fourth step.


@pytest.mark.parametrize(
    "flags",
    [
        *(
            f"{precision} --moe-dispatch {dispatch}"
            for precision in (
                "--fp16",
                "--memory-efficient-fp16",
                "--bf16",
                "--memory-efficient-bf16",
                "--amp",
            )
            for dispatch in ("sorted", "einsum")
        ),
        "--amp --checkpoint-activations",
        "--fp16 --moe-kernel torch",
        *(f"{precision} --moe-compile" for precision in ("--fp16", "--bf16", "--amp")),
    ],
)
def test_commands(data, tmp_path, on_the_cpu, flags):
    assert train(data, tmp_path, f"{SHORT} {flags}").series() == pytest.approx(on_the_cpu, rel=0.03)
    if (precision := flags.split()[0]) in ("--fp16", "--bf16"):
        assert len(generate(data, tmp_path / "checkpoint_last.pt", precision).translations) == 40


@pytest.mark.parametrize(
    "router",
    ["softmax", "cosine", "sigmoid", "hash", "balanced", "expert_choice --decoder-moe-freq 0"],
)
def test_routers_match_the_cpu_and_both_searches_agree(router):
    built = talkative(f"--moe-router {router}", 0, 700)
    expected, sample = loss_and_gradients(built, batch())[:2], move_to_cuda(batch())
    built.model.zero_grad()
    built.model.cuda()
    actual = loss_and_gradients(built, sample)[:2]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_device=False)
    assert_same_hypotheses(*both_searches([built], Namespace(max_len_b=12), sample))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_default_kernel_passes_its_first_check(dtype):
    layer = MoELayer(64, 128).to("cuda", dtype)
    assert layer.experts.is_fused(torch.ones(9, 64, device="cuda", dtype=dtype))


@pytest.mark.parametrize("more", ["", "--moe-consistency-wt 1", "--moe-train-only experts,routers"])
def test_it_learns_with_dropout_and_validates(data, tmp_path, more):
    flags = "--fp16 --fp16-init-scale 4 --dropout 0.1 --attention-dropout 0.1 --max-epoch 2"
    result = train(data, tmp_path, f"{flags} {more} --distributed-world-size 1")
    first, second = (float(log["valid_loss"]) for log in result.logs("valid"))
    assert second < first


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
def test_sharded_experts_save_the_weights_of_replicated_ones(data, tmp_path):
    for ranks in (1, 2):
        flags = f"{SHORT} --distributed-world-size 2 --moe-expert-parallel-size {ranks}"
        words = shlex.split(training_flags(data, tmp_path / str(ranks), flags))
        subprocess.run([sys.executable, "-m", "fairseq_cli.train", *words], check=True, timeout=300)
    saved = (torch.load(tmp_path / f"{ranks}/checkpoint_last.pt")["model"] for ranks in (1, 2))
    torch.testing.assert_close(*saved, atol=0.01, rtol=0)


def test_the_vocabulary_s_gradient_does_not_overflow_before_it_is_scaled():
    features = torch.full((16384, 8), 30.0, device="cuda", dtype=torch.float16)
    weight = features.new_zeros(256, 8).requires_grad_()
    target = torch.zeros(len(features), dtype=torch.int64, device="cuda")
    (vocabulary_loss(features, weight, target, 0, False).loss / 64).backward()
    assert weight.grad[0, 0].item() == pytest.approx(-16384 * 30 / 64, rel=0.01)
