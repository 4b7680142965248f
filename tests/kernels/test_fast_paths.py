"""Each fast path against the plain torch or fairseq operation, in values and gradients."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_moe.kernels import hardware, product
from fairseq_moe.kernels.attention import attend
from fairseq_moe.kernels.dropout import dropout
from fairseq_moe.kernels.grouped_linear import grouped_linear
from fairseq_moe.kernels.linear import linear
from fairseq_moe.kernels.vocabulary_loss import vocabulary_loss
from tests.support.reference import assert_same_function, leaves

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture(params=["this processor", "no oneDNN", "AVX-512 and bf16"])
def processor(request, monkeypatch):
    """Every processor's choice of kernels also runs on the others, only more slowly."""
    if request.param != "this processor":
        wide = request.param != "no oneDNN"
        monkeypatch.setattr(hardware, "ONEDNN", wide and hardware.ONEDNN)
        monkeypatch.setattr(hardware, "ONEDNN_BEATS_BLAS", wide)
        monkeypatch.setattr(hardware, "AVX512", wide)
        monkeypatch.setattr(hardware, "NATIVE_BF16", wide)
        monkeypatch.setattr(product, "SMALL", 2**16)


@dtypes
@pytest.mark.parametrize(
    "shape", [(0, 8, 4), (3, 5, 7), (301, 96, 130), (77, 520, 64), (75, 16, 4100)]
)
def test_linear(processor, dtype, shape):
    rows, width, out = shape
    inputs, exact = leaves(dtype, (rows, 1, width), (out, width), (out,))
    assert linear(*inputs).dtype == dtype
    assert_same_function(linear(*inputs), inputs, F.linear(*exact), exact)
    linear(*inputs[:2]).div_(2)  # fairseq's search divides the logits in place.


@dtypes
@pytest.mark.parametrize("seed", range(3))
def test_grouped_linear(processor, dtype, seed):
    rng = random.Random(seed)
    sizes, tail = rng.sample([0, 0, 1, 7, 9, 203], 6), seed
    width, out = rng.choice([13, 520]), rng.choice([30, 129])
    inputs, exact = leaves(dtype, (sum(sizes) + tail, width), (6, out, width), (6, out))
    groups = map(F.linear, exact[0].split([*sizes, tail]), *exact[1:])
    expected = F.pad(torch.cat(list(groups)), (0, 0, 0, tail))
    assert_same_function(grouped_linear(*inputs, sizes), inputs, expected, exact)


@dtypes
@pytest.mark.parametrize(
    ("tokens", "words", "smoothing"), [(1, 5, 0), (40, 30, 0.3), (700, 9000, 0.1)]
)
def test_vocabulary_loss(processor, dtype, tokens, words, smoothing):
    inputs, exact = leaves(dtype, (tokens, 8), (words, 8))
    logits = F.linear(*exact)
    target = torch.where(torch.rand(tokens) < 0.5, logits.argmax(1), logits.argmin(1))
    expected, nll_loss = label_smoothed_nll_loss(logits.log_softmax(1), target, smoothing)
    actual = vocabulary_loss(*inputs, target, smoothing, count_correct=True)
    assert actual.loss.dtype == torch.float32
    assert actual.nll_loss.item() == pytest.approx(nll_loss.item(), rel=0.01, abs=0.01)
    assert abs(actual.correct - (logits.argmax(1) == target).sum()) <= 0.02 * tokens
    if tokens > 1:
        assert_same_function(actual.loss.expand(2), inputs, expected.expand(2), exact)
    with torch.no_grad():
        assert vocabulary_loss(*inputs, target, smoothing, False).loss == actual.loss


@dtypes
@pytest.mark.parametrize(("tokens", "words", "weight"), [(3, 5, 0.5), (41, 30, 5), (333, 900, 1)])
def test_vocabulary_loss_with_consistency(processor, dtype, tokens, words, weight):
    inputs, exact = leaves(dtype, (2 * tokens, 8), (words, 8))
    target, counted = torch.randint(words, (tokens,)), torch.arange(tokens) % 5 != 1
    passes = [
        logits[counted].log_softmax(1) for logits in F.linear(*exact).view(-1, 2, words).unbind(1)
    ]
    entropies = sum(label_smoothed_nll_loss(each, target[counted], 0.1)[0] for each in passes)
    kls = sum(F.kl_div(*pair, reduction="sum", log_target=True) for pair in (passes, passes[::-1]))
    target, counted = target.repeat_interleave(2), counted.repeat_interleave(2)
    actual = vocabulary_loss(*inputs, target, 0.1, False, ~counted, weight)
    assert actual.divergence.item() == pytest.approx(kls.item(), rel=0.01)
    assert_same_function(actual.loss.expand(2), inputs, (entropies + weight * kls).expand(2), exact)


def test_vocabulary_loss_of_a_word_whose_probability_underflows():
    features, weight = torch.tensor([[200.0]]), torch.tensor([[1.0], [-1.0]])
    assert vocabulary_loss(features, weight, torch.tensor([1]), 0, False).loss == 400


@pytest.mark.parametrize("consistency", [0, 1])
def test_vocabulary_loss_never_holds_all_logits(consistency):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    inputs = leaves(torch.float32, (4096, 4), (32_000, 4))[0]
    with Largest() as largest:
        target = torch.zeros(4096, dtype=torch.int64)
        vocabulary_loss(*inputs, target, 0.1, True, None, consistency).loss.backward()
    assert largest.elements <= 512 * 32_000


@dtypes
@pytest.mark.parametrize("rate", [0, 0.001, 0.1, 0.5, 1])
def test_dropout_drops_independent_elements_at_its_rate(dtype, rate):
    x = torch.ones(100_001, 3, dtype=dtype, requires_grad=True)
    torch.manual_seed(1)
    output = dropout(x, rate)
    dropped = (output == 0).flatten().double()
    margin = 4 * math.sqrt(rate / len(dropped)) + 1e-5
    assert dropped.mean().item() == pytest.approx(rate, abs=margin)
    assert (dropped[1:] * dropped[:-1]).mean().item() == pytest.approx(rate**2, abs=margin)
    assert output.max().item() == pytest.approx(1 / (1 - rate) if rate < 1 else 0, rel=0.005)
    assert_close(torch.autograd.grad(output.sum(), x)[0], output)
    torch.manual_seed(1)
    assert_close(dropout(x, rate, residual=2 * x), 2 + output)


@dtypes
@pytest.mark.parametrize("keys", [7, 40, 100])
@pytest.mark.parametrize("rate", [0, 1e-9])  # The second takes dropout's path, and drops nothing.
def test_attention(processor, dtype, keys, rate):
    inputs, exact = leaves(dtype, (3, 2, 5, 8), (3, 2, keys, 8), (3, 2, keys, 8))
    visible = (torch.rand(3, 1, 5, keys) < 0.6).index_fill(3, torch.tensor(0), True)
    scores = (exact[0] @ exact[1].mT / math.sqrt(8)).masked_fill(~visible, -math.inf)
    expected = scores.softmax(-1) @ exact[2]
    actual = attend(*inputs, visible, rate)
    assert_same_function(actual, inputs, expected, exact)
    assert_close(attend(*(x.detach() for x in inputs), visible, rate), actual, atol=0.02, rtol=0.02)
