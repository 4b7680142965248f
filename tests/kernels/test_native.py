"""The Numba kernels, against the torch code that they stand in for."""

import math
import os
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fairseq_moe import MoEConfig, MoELayer
from fairseq_moe.kernels import native
from fairseq_moe.kernels.attention import attend
from fairseq_moe.kernels.capturing import as_tape
from fairseq_moe.kernels.decoding_weights import quantised
from fairseq_moe.kernels.grouped_linear import grouped_linear
from fairseq_moe.kernels.native import launching, team, tile
from fairseq_moe.kernels.native.launching import natively
from fairseq_moe.kernels.native.products import PanelWeights
from fairseq_moe.transformer.inference import prepare_for_decoding
from tests.support.commands import ROOT


@pytest.fixture(autouse=True)
def shared_among_threads(monkeypatch):
    monkeypatch.setattr(launching, "SHARE", 1)
    monkeypatch.setattr(team, "WORTH_WAKING", 1)
    with torch.no_grad():
        yield


def rounded(matrix, largest=127):
    integers, scales = quantised(matrix, largest)
    return integers * scales


@pytest.mark.parametrize("seed", range(20))
def test_products_of_any_shape(seed):
    rng = random.Random(seed)
    inputs, outputs = rng.choice([1, 7, 32, 130, 700]), rng.choice([1, 15, 64, 65, 333])
    sizes = [rng.choice([0, 1, 5, 6, 7, 20]) for _ in range(rng.choice([1, 4]))]
    rows = torch.randn(sum(sizes) + rng.choice([0, 3]), inputs)
    weight, bias = torch.randn(len(sizes), outputs, inputs), torch.randn(len(sizes), outputs)
    with natively(rng.choice([1, 3])):
        fp32 = PanelWeights()(rows, weight, bias, sizes)
        int8 = PanelWeights(weight)(rows, None, bias, sizes)
    assert_close(fp32, grouped_linear(rows, weight, bias, sizes), atol=1e-3, rtol=0)
    # A half may be rounded either way.
    wrong = (
        int8 - grouped_linear(rounded(rows), rounded(weight, tile.LARGEST_WEIGHT), bias, sizes)
    ).abs() > 1e-3
    assert wrong.any(1).sum() <= 1


def test_int8_keeps_the_largest_sums_and_a_nan():
    rows, weight = torch.ones(4, 4096), torch.ones(3, 4096)
    rows[1], rows[2, 5], rows[3], weight[1] = -1, math.nan, 0, -1
    actual = PanelWeights(weight)(rows, None, None, [4])
    assert_close(actual, F.linear(rows, weight), equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")]
)
def test_on_older_processors(name, features):
    settings = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-m", "pytest", __file__], env=settings, cwd=ROOT, check=True)


@pytest.mark.parametrize("seed", range(8))
def test_attention_and_layer_norm(seed):
    rng = random.Random(seed)
    width, length = rng.choice([3, 16, 40]), rng.choice([1, 16, 37])
    query, (key, value) = 3 * torch.randn(2, 3, 5, width), torch.randn(2, 2, 3, length, width)
    visible = torch.rand(2, 1, rng.choice([1, 5]), length) < 0.5
    visible[..., -1] = True
    x, (weight, bias) = 100 + torch.randn(7, width), torch.randn(2, width)
    with natively(2):
        mixed = [attend(query, key, value, mask, 0) for mask in (visible, None)]
        normal = native.layer_norm(x, weight, bias, 1e-5)
    assert_close(mixed, [attend(query, key, value, mask, 0) for mask in (visible, None)])
    assert_close(normal, F.layer_norm(x, [width], weight, bias), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 1},
        {"expert_count": 37, "top_k": 5},
        {"router": "expert_choice"},
        {"expert_groups": 4, "top_groups": 1},
        {"bias_update_rate": 0.1},
    ],
)
def test_the_layer_routes_and_answers_as_in_torch(options):
    layer, x = MoELayer(20, 33, MoEConfig(**options)).eval(), torch.randn(3, 9, 20)
    if layer.router.balance.bias is not None:
        layer.router.balance.bias.normal_()
    expected, routing = layer(x)
    prepare_for_decoding(layer, None, compile=True)
    with natively(2):
        actual, own = layer(x)
    assert_close((actual, vars(own)), (expected, vars(routing)))


def test_a_kernel_refuses_what_it_would_misread():
    with pytest.raises(TypeError, match="float32"):
        native.layer_norm(torch.ones(2, 4).half(), torch.ones(4), torch.ones(4), 0.1)


@pytest.mark.parametrize(
    "change",
    [
        lambda y: torch.relu_(2.0 * y + y),
        lambda y: y.sort().values.tanh() + y.T.reshape(y.shape),
        lambda y: y * float(y[0, 0]),
        lambda y: y * y[0].tolist()[0],
        lambda y: y + y[y > 0].sum(),
    ],
)
def test_a_tape_follows_new_values_unless_it_cannot(change):
    state, weight, idle = torch.randn(4, 8), torch.randn(8), torch.zeros(4, dtype=torch.bool)
    expected, calls = state.clone(), []

    def step():
        calls.append(None)
        state.copy_(change(native.layer_norm(state, weight, weight, 1e-5)))

    replay = as_tape(step, idle)
    replay(2) if replay else (step(), step())
    for _ in range(3):
        expected = change(F.layer_norm(expected, [8], weight, weight))
    assert_close(state, expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == (1 if replay else 3)


def test_a_kernel_compiles_where_nothing_can_be_cached(tmp_path):
    (tmp_path / "file").touch()
    settings = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
    }
    code = "from fairseq_moe.kernels.native import rows; assert rows._look_up.address"
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == 0 and "set NUMBA_CACHE_DIR" in result.stderr
