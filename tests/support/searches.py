"""Runs the fast search beside fairseq's own."""

from argparse import Namespace
from contextlib import nullcontext

import torch
from fairseq.sequence_generator import SequenceGenerator
from omegaconf import OmegaConf
from torch.testing import assert_close

from fairseq_moe.compat.patching import REGISTRY
from fairseq_moe.plugin.generator import MoEGenerator
from fairseq_moe.search import capacity
from tests.support.models import EOS, batch, build, sentences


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
    for name in ("CPU", "NATIVE", "GPU"):
        monkeypatch.setattr(capacity, name, getattr(capacity, name)._replace(hypotheses=hypotheses))


def random_case(rng, seed):
    """What builds its models, given further flags; its options; its batch; and its prefixes."""
    words = rng.choice([12, 36, 700])
    variants = [
        "",
        "--moe-freq 1 --moe-top1-expert --decoder-normalize-before --decoder-learned-pos",
        "--moe-freq 0 --decoder-attention-heads 4 --layernorm-embedding",
        "--moe-dispatch einsum --moe-top-k 3 --max-target-positions 9",
        "--moe-router sigmoid --moe-shared-experts 1 --activation-fn swiglu --moe-eom 0.2",
        "--moe-router cosine --moe-route-by sentence --moe-cmr --activation-fn gelu",
        "--moe-router hash --encoder-embed-dim 42 --decoder-embed-dim 42 --moe-fom 0.1",
        "--moe-router expert_choice --decoder-moe-freq 0",
    ]
    members = [(rng.choice(variants), seed + i) for i in range(rng.choice([1, 1, 2]))]
    options = Namespace(
        beam=rng.choice([1, 2, 5, 9]),
        lenpen=rng.choice([0.3, 1, 1.5]),
        unnormalized=rng.random() < 0.2,
        unkpen=rng.choice([0, 2, -2]),
        min_len=rng.choice([0, 1, 4]),
        max_len_a=rng.choice([0, 1.2]),
        max_len_b=rng.choice([4, 20]),
        temperature=rng.choice([1, 0.7, 2]),
        no_repeat_ngram_size=rng.choice([0, 0, 1, 2, 3]) if words > 12 else rng.choice([0, 2]),
    )
    sample = batch(sentences(rng.choice([1, 3, 11]), seed, words=words), rng.random() < 0.7)
    arguments = {
        "prefix_tokens": rng.choice([None, None, sample["target"][:, :1], sample["target"][:, :5]]),
        "bos_token": rng.choice([None, 5]),
    }

    def builts(more=""):
        return [talkative(f"{flags} {more}", own_seed, words) for flags, own_seed in members]

    return builts, options, sample, arguments
