"""Holds the Triton twins to the torch code that they stand in for, on any device."""

import math
import random
from argparse import Namespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fairseq_moe import MoEConfig, MoELayer
from fairseq_moe.kernels import row_losses
from fairseq_moe.kernels.attention import attend, store
from fairseq_moe.kernels.fusing import fusing
from fairseq_moe.kernels.summing import layer_norm
from fairseq_moe.moe import Hints
from fairseq_moe.search.beams import Beams
from fairseq_moe.search.candidates import choose_words
from fairseq_moe.search.places import Places
from fairseq_moe.search.rules import Rules
from fairseq_moe.transformer.layout import Layout
from tests.support.models import EOS, PAD, batch, sentences
from tests.support.searches import assert_same_hypotheses, both_searches, fast_search, talkative

ERRORS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_near(actual, expected, dtype):
    error = ERRORS[dtype]
    assert actual.dtype == dtype
    assert_close(actual.double().cpu(), expected.double().cpu(), atol=error, rtol=error)


def check_attention(rng, dtype, device):
    width, length, queries = (rng.choice(n) for n in ([3, 16, 40], [1, 37, 100], [1, 5, 19]))
    query = (2 * torch.randn(2, 3, queries, width)).to(device, dtype)
    key, value = torch.randn(2, 2, 3, length, width).to(device, dtype)
    visible = torch.rand(2, 1, rng.choice([1, queries]), length, device=device) < 0.3
    visible[..., :64], visible[..., -1] = False, True
    for mask in (None, visible):
        expected = F.scaled_dot_product_attention(
            query.double(), key.double(), value.double(), mask
        )
        hidden = key.new_zeros((), dtype=bool) if mask is None else ~mask.any(2)[..., None]
        with fusing("gpu"):
            actual = attend(
                query, *(x.masked_fill(hidden, math.nan) for x in (key, value)), mask, 0
            )
        assert_near(actual, expected, dtype)


def check_rows(rng, dtype, device):
    width = rng.choice([3, 16, 600])
    x = (10 + torch.randn(6, width)).to(device, dtype)
    weight, bias = torch.randn(2, width).to(device, dtype)
    slots = torch.randn(3, 4, 2, 1, width).to(device, dtype)
    new = torch.tensor([[3, 3], [0, 0], [1, 1]], device=device), x.view(3, 2, 1, width)
    store(expected := slots.clone(), *new)
    with fusing("gpu"):
        normal = layer_norm(x, weight, bias, 1e-5)
        store(slots, *new)
    assert_near(normal, F.layer_norm(x.double(), [width], weight.double(), bias.double()), dtype)
    assert torch.equal(slots, expected)


def check_experts(rng, dtype, device, counts=(1, 27)):
    options = rng.choice([{}, {"top_k": 1}, {"expert_count": 37, "top_k": 5}, {"router": "cosine"}])
    layer = MoELayer(20, 33, MoEConfig(**options)).to(device, dtype).eval()
    x = torch.randn(rng.choice(counts), 20).to(device, dtype)
    padding = torch.rand(len(x), device=device) < 0.3
    for hints in (None, Hints(padding=padding)):
        with fusing("gpu"):
            actual, own = layer(x, hints=hints)
        expected, routing = layer(x, hints=hints)
        assert_near(actual, expected, dtype)
        assert_close((own.probabilities, own.weights), (routing.probabilities, routing.weights))


def check_words(rng, dtype, device, vocabularies=(24, 700)):
    beam, places, words = rng.choice([1, 2, 5]), 4, rng.choice(vocabularies)
    rules = Rules(beam, PAD, 3, EOS, rng.choice([0, 3]), unk_penalty=rng.choice([0, -3]))
    fused, plain = (Beams.empty(places, beam, 8, 1, torch.device(device)) for _ in range(2))
    for beams in (fused, plain):
        beams.start()
        beams.limits.copy_(torch.tensor([9, 9, 1, 9]))
        beams.prefixes.fill_(PAD)[1, 0] = 7
    for step in range(3):
        logits = torch.randn(places * beam, words).to(device, dtype)
        logits[:, [PAD, EOS, -1]] += 2
        logits[-beam:, 9] = math.nan if step == 1 else 0
        with fusing("gpu"):
            choose_words([logits.clone()], fused, Layout(places, beam), rules)
        choose_words([logits.clone()], plain, Layout(places, beam), rules)
        assert_close((fused.trail.totals, fused.room), (plain.trail.totals, plain.room))
        # Half-precision logits tie, so there the words need only be distinct.
        totals, parents, chosen = (each[:, step, beam:].cpu() for each in fused.trail)
        for place in range(places):
            found = totals[place].isfinite()
            pairs = list(
                zip(parents[place, found].tolist(), chosen[place, found].tolist(), strict=True)
            )
            assert len(set(pairs)) == len(pairs) and all(word != PAD for _, word in pairs)
        if dtype is torch.float32:
            assert torch.equal(fused.words[~plain.idle], plain.words[~plain.idle])
        for own, other in zip(plain.tensors(), fused.tensors(), strict=True):
            own.copy_(other)


def check_losses(rng, dtype, device):
    assert row_losses.agrees(torch.device(device), dtype, rng.choice([3, 300, 2048, 9001]))


CHECKS = check_attention, check_rows, check_experts, check_words, check_losses


def interpret():
    """In Triton's interpreter, which cannot multiply bf16."""
    for seed in range(6):
        torch.manual_seed(seed)
        for check in CHECKS:
            with torch.no_grad():
                check(random.Random(seed), (torch.float32, torch.float16)[seed % 2], "cpu")
    built, options, sample = (
        talkative("", 0, 36),
        Namespace(beam=3, max_len_b=4),
        batch(sentences(2)),
    )
    expected = both_searches([built], options, sample)[1]
    with patch.object(Places, "trimmed_step", Places.step), fusing("gpu"):
        assert_same_hypotheses(fast_search([built], options, sample), expected)


if __name__ == "__main__":
    interpret()
