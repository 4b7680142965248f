"""Holds a fused backend to the plain loop and the per-token reference, on any device."""

import copy
from unittest.mock import patch

import torch

from fairseq_moe import MoEConfig, MoELayer
from fairseq_moe.kernels.grouped_backends import choose_backend, group_ends
from fairseq_moe.kernels.grouped_linear import fused_linear, grouped_linear
from tests.support.reference import assert_same_function, leaves, reference_moe

SIZES = [0, 1, 7, 0, 9, 150, 0]


def check_backend(backend, dtype, device, width, out, sizes=SIZES):
    for spare in (0, 3):
        rows = sum(sizes) + spare
        shapes = (rows, width), (len(sizes), out, width), (len(sizes), out)
        inputs, exact = leaves(dtype, *shapes, device=device)
        actual = fused_linear(backend, *inputs, group_ends(sizes, rows, torch.device(device)))
        assert_same_function(actual, inputs, grouped_linear(*exact, sizes), exact)


def check_layer(dtype, device, **settings):
    layer = MoELayer(24, 40, MoEConfig(5, 3, capacity_factor=0.7, **settings), torch.tanh).to(
        device, dtype
    )
    (tokens,), exact = leaves(dtype, (50, 24), device=device)
    assert layer.experts.is_fused(tokens)
    reference = copy.deepcopy(layer).double()
    inputs, exact = [tokens, *layer.parameters()], [*exact, *reference.parameters()]
    assert_same_function(layer(tokens)[0], inputs, reference_moe(reference, exact[0]), exact)


def interpret():
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # Unwritten memory reads as NaN.
    for dtype in (torch.float32, torch.float16):  # The interpreter cannot multiply bf16.
        check_backend("triton", dtype, "cpu", 77, 131)
        check_backend("triton", dtype, "cpu", 70, 20, [300, 5])  # The tallest tiles.
        for dispatch in ("sorted", "einsum"):
            check_layer(dtype, "cpu", kernel="triton", dispatch=dispatch)
    with patch("fairseq_moe.kernels.hardware.runs_triton", return_value=True):  # Its first use.
        weight = torch.ones(2, 8, 8).half()
        assert choose_backend("auto", weight[0], weight) == "triton"


if __name__ == "__main__":
    interpret()
