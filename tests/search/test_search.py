"""The fast search against fairseq's own, on the same models."""

import math
import random
from argparse import Namespace

import pytest
import torch
from fairseq.token_generation_constraints import pack_constraints
from torch.testing import assert_close

from fairseq_moe.kernels.native import launching, team
from fairseq_moe.search import capacity
from fairseq_moe.search.candidates import best_candidates
from fairseq_moe.search.places import Places
from fairseq_moe.search.rules import ban_repeats
from fairseq_moe.transformer.layout import Layout
from tests.support.commands import STOCK
from tests.support.models import PAD, batch, build, sentences
from tests.support.searches import (
    assert_same_hypotheses,
    both_searches,
    fast_search,
    fixed,
    hold,
    random_case,
    talkative,
)


@pytest.mark.parametrize("seed", range(48))
def test_random_models_and_options_give_the_hypotheses_of_fairseq(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(capacity, "SHORTEST_SOURCE", rng.choice([2, 4, 16]))
    hold(monkeypatch, rng.choice([9, 20, 320]))
    build_all, options, sample, arguments = random_case(rng, seed)
    builts = build_all()
    eager, expected = both_searches(builts, options, sample, **arguments)
    assert_same_hypotheses(eager, expected)
    with monkeypatch.context() as patch:  # A GPU's step, with its reads after every fourth.
        patch.setattr(Places, "trimmed_step", Places.step)
        patch.setattr(capacity, "CPU", capacity.GPU._replace(hypotheses=capacity.CPU.hypotheses))
        assert_same_hypotheses(fast_search(builts, options, sample, **arguments), expected)

    monkeypatch.setattr(launching, "SHARE", rng.choice([1, launching.SHARE]))
    monkeypatch.setattr(team, "WORTH_WAKING", 1)
    cores = rng.choice([1, 2, 3])
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    compiled = list(map(fixed, build_all("--moe-dispatch auto --moe-compile")))
    for _ in range(2):  # The second search finds the first one's tapes and caches.
        assert_same_hypotheses(fast_search(compiled, options, sample, **arguments), expected)


def test_a_prefix_that_is_only_padding_leaves_its_sentence_free():
    prefix = torch.tensor([[7, 8], [PAD, PAD], [9, PAD]])
    options, sample = Namespace(max_len_b=9), batch(sentences(3))
    assert_same_hypotheses(
        *both_searches([talkative("", 0, 36)], options, sample, prefix_tokens=prefix)
    )


@pytest.mark.parametrize("size", [1, 2, 3])
def test_neither_search_repeats_an_ngram(size):
    def repeats(results):
        texts = [hypothesis["tokens"].tolist() for found in results for hypothesis in found]
        ngrams = [[tuple(t[i : i + size]) for i in range(len(t) - size + 1)] for t in texts]
        return any(len(set(grams)) < len(grams) for grams in ngrams)

    for blocking in (0, size):
        options = Namespace(max_len_b=20, no_repeat_ngram_size=blocking)
        assert list(map(repeats, both_searches([build()], options, batch()))) == [not blocking] * 2


def test_ban_repeats_bans_exactly_the_repeats_but_not_a_forced_word():
    scores = torch.tensor([[0.0] * 5, [-math.inf, 0, -math.inf, -math.inf, -math.inf]])
    ban_repeats(scores, torch.tensor([[3, 1, 3, 4, 0, 3]] * 2), 2)
    assert scores.isfinite().int().tolist() == [[1, 0, 1, 1, 0], [0, 1, 0, 0, 0]]


@pytest.mark.parametrize("vocabulary", [7, 352, 353, 383, 1024, 9712])
def test_best_candidates_is_a_top_k(vocabulary):
    scores, totals = torch.randn(6, 5, vocabulary), torch.randn(6, 5)
    scores[0, 1, -1] = scores[1, 4, -2] = 9
    scores[2, 3] = math.nan
    values, places = (scores + totals[..., None]).nan_to_num(-math.inf).flatten(1).topk(10)
    expected = values, places // vocabulary, places % vocabulary
    actual = best_candidates(scores.flatten(0, 1), Layout(6, 5), totals, 10)
    assert_close(tuple(actual), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"sampling": True},
        {"diverse_beam_groups": 5},
        {"diversity_rate": 0.5},
        {"match_source_len": True},
        {"constraints": "ordered"},
        {"print_alignment": "hard"},
        {"score_reference": True},
        {"retain_dropout": True},
    ],
)
def test_other_searches_stay_with_fairseq_and_treat_the_model_like_a_stock_one(options):
    results = []
    for built in (build("--moe-freq 0"), build("", STOCK)):
        built.model.load_state_dict(talkative("--moe-freq 0", 0, 36).model.state_dict())
        generator = built.task.build_generator([built.model], Namespace(max_len_b=12, **options))
        assert not getattr(generator, "is_fast", False)
        sample = batch()
        if results and "diverse_beam_groups" in options:  # Have main's stock model act as PyPI's.
            generator.search.diversity_discount, generator.search.candidate_multiple = 0, 2
        if results and "match_source_len" in options:
            sample["net_input"]["src_lengths"] -= 1
        torch.manual_seed(1)
        wanted = (
            pack_constraints([[torch.tensor([7, 8])]] * 5) if "constraints" in options else None
        )
        results.append(generator.generate([built.model], sample, constraints=wanted))
    assert_close(*([[h["tokens"] for h in found] for found in result] for result in results))


def test_the_search_is_a_choice_and_sees_weights_that_change():
    built = build("--moe-search fairseq")
    assert not built.task.build_generator([built.model], Namespace()).is_fast

    built, options = talkative("", 0, 5000), Namespace(max_len_b=5)
    generator = built.task.build_generator([built.model], options)
    generator.generate([built.model], batch())
    for parameter in built.model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # As fairseq's optimisers do.
    expected = both_searches([built], options, batch())[1]
    assert_same_hypotheses(generator.generate([built.model], batch()), expected)
