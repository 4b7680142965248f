"""Runs the fast search beside fairseq's own."""

from contextlib import nullcontext

import torch
from fairseq.sequence_generator import SequenceGenerator
from torch.testing import assert_close

from fairseq_moe.compat.patching import REGISTRY
from fairseq_moe.plugin.generator import MoEGenerator
from tests.support.models import EOS, build


def talkative(flags, seed, words):
    """A random model with varied words, which ends its sentences at varied lengths."""
    built = build(flags, seed=seed, words=words)
    decoder = built.model.decoder
    weight = 0.4 * torch.randn_like(decoder.output_projection.weight)
    weight[EOS] *= 2
    decoder.output_projection.weight = torch.nn.Parameter(weight)
    return built


def both_searches(builts, options, sample, **arguments):
    models, task = [built.model for built in builts], builts[0].task
    fast = task.build_generator(models, options)
    stock = task.build_generator(models, options, seq_gen_cls=SequenceGenerator)
    assert type(fast) is MoEGenerator and fast.is_fast
    ours = fast.generate(models, sample, **arguments)
    # Unpatched, fairseq bans no repeats.
    with nullcontext() if stock.repeat_ngram_blocker else REGISTRY.undone():
        return ours, stock.generate(models, sample, **arguments)


def assert_same_hypotheses(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert [h["tokens"].tolist() for h in ours] == [h["tokens"].tolist() for h in theirs]
        for key in ("score", "positional_scores"):
            assert_close([h[key] for h in ours], [h[key] for h in theirs], atol=1e-4, rtol=1e-5)
