"""Runs the fast search beside fairseq's own."""

from contextlib import nullcontext

import torch
from fairseq.sequence_generator import SequenceGenerator
from omegaconf import OmegaConf
from torch.testing import assert_close

from fairseq_moe.compat.patching import REGISTRY
from fairseq_moe.plugin.generator import MoEGenerator
from fairseq_moe.search import capacity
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
    stock = task.build_generator(models, options, seq_gen_cls=SequenceGenerator)
    ours = fast_search(builts, options, sample, **arguments)
    # Unpatched, fairseq bans no repeats.
    with nullcontext() if stock.repeat_ngram_blocker else REGISTRY.undone():
        return ours, stock.generate(models, sample, **arguments)


def fixed(built):
    """As fairseq-generate prepares it."""
    settings = {"generation": {}, "common": {"fp16": False, "bf16": False}}
    built.model.prepare_for_inference_(OmegaConf.create(settings))
    return built


def fast_search(builts, options, sample, **arguments):
    models = [built.model for built in builts]
    generator = builts[0].task.build_generator(models, options)
    assert type(generator) is MoEGenerator and generator.is_fast
    return generator.generate(models, sample, **arguments)


def assert_same_hypotheses(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert [h["tokens"].tolist() for h in ours] == [h["tokens"].tolist() for h in theirs]
        for key in ("score", "positional_scores"):
            assert_close([h[key] for h in ours], [h[key] for h in theirs], atol=1e-4, rtol=1e-5)


def hold(monkeypatch, hypotheses):
    """Give each worker places for only so many."""
    for name in ("CPU", "NATIVE"):
        monkeypatch.setattr(capacity, name, getattr(capacity, name)._replace(hypotheses=hypotheses))
