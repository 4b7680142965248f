"""`MoELayer` alone, forward and backward, beside a dense network that does the same products."""

import time
from statistics import median

import torch
from torch import Tensor, nn

from benchmarks import harness
from fairseq_moe import MoEConfig, MoELayer
from fairseq_moe.transformer.basics import Linear

# Width, hidden width, tokens.
SHAPES = [(128, 256, 4096), (200, 520, 2900), (512, 2048, 4096)]
ROUNDS = 7


def seconds(module: nn.Module, tokens: Tensor) -> float:
    module.zero_grad()
    start = time.perf_counter()
    output = module(tokens)
    (output[0] if isinstance(output, tuple) else output).backward(tokens.detach())
    if tokens.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _measure(width: int, hidden: int, count: int) -> list[float]:
    tokens = torch.randn(count, width, requires_grad=True)
    modules = [
        nn.Sequential(Linear(width, 2 * hidden), nn.ReLU(), Linear(2 * hidden, width)),
        *(MoELayer(width, hidden, MoEConfig(experts)) for experts in (8, 64)),
        MoELayer(width, hidden, MoEConfig(dispatch="einsum")),
    ]
    rounds = [[seconds(module, tokens) for module in modules] for _ in range(ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def run() -> None:
    harness.print_header(
        "Width / hidden, tokens", "Dense, ms", "8 experts", "64 experts", "8, einsum"
    )
    for width, hidden, count in SHAPES:
        dense, *others = harness.in_new_process(_measure, width, hidden, count)
        ratios = (f"{other / dense:.2f}x" for other in others)
        harness.print_row(f"{width} / {hidden}, {count}", f"{1000 * dense:.0f}", *ratios)
