"""The step as an accelerator takes it, and the places that sentences pass through."""

import logging
import math
import random
import sys
import threading
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from benchmarks.operations import Counter
from fairseq_moe.errors import InputError
from fairseq_moe.kernels import attention, capturing
from fairseq_moe.kernels.native.team import Program
from fairseq_moe.search import capacity
from fairseq_moe.search.places import Places, Shape
from fairseq_moe.search.requests import Intake, Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.search.searcher import Searcher
from fairseq_moe.transformer.compiling import compiled
from tests.support.models import EOS, PAD, batch, build, sentences
from tests.support.searches import assert_same_hypotheses, fast_search, fixed, hold, talkative

RULES, SHAPE = Rules(4, PAD, 3, EOS), Shape(4, 16, 16)


def requests(count, seed=0, longest=9, limit=12):
    pairs = sentences(count, seed, longest)
    return [
        Request(n, each["source"].tolist(), EOS, limit, (), [0]) for n, each in enumerate(pairs)
    ]


def filled(model):
    places = Places([model.eval()], RULES, SHAPE)
    places.admit(Intake([model], RULES, SHAPE)(requests(3)), 0)
    return places


def search(searcher, asked, rules=RULES):
    found = {}
    searcher.search(asked, rules, rules.beam, found.update)
    return found


@torch.inference_mode()
def operations_on_meta(flags, rules=RULES):
    places = Places([build(flags, words=700).model.eval().to("meta", torch.half)], rules, SHAPE)
    places.step()
    with Counter("meta") as counter:
        places.step()
    return counter.total


def test_a_step_reads_nothing_and_does_not_grow_with_the_experts():
    few, many = (operations_on_meta(f"--moe-expert-count {count}") for count in (8, 128))
    assert 0 < few == many


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-router hash --decoder-learned-pos",
        "--moe-route-by sentence --moe-cmr --moe-shared-experts 1",
    ],
)
def test_other_routers_and_every_rule_read_nothing(flags):
    rules = RULES._replace(temperature=0.5, unk_penalty=1, no_repeat_ngram_size=2)
    assert operations_on_meta(flags, rules) > operations_on_meta(flags)


def _with_backend(backend, compile=torch.compile):
    if backend == "inductor":
        return compile
    return lambda function, options, **rest: compile(function, backend=backend, **rest)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@torch.inference_mode()
def test_torch_compiles_a_step_as_one_graph(monkeypatch, backend):
    model = talkative("", 0, 700).model
    plain, captured = filled(model), filled(model)
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", _with_backend(backend))
    step = compiled.__wrapped__(Places.step)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(6):
            plain.step()
            step(captured)
    assert plain.beams.steps.max() == 6
    assert_close(captured.beams.trail.totals, plain.beams.trail.totals)
    assert_close(captured.beams.words[:3], plain.beams.words[:3])


def _fail(*_):
    raise RuntimeError("operation not permitted")


@pytest.mark.parametrize(
    ("graph_of", "cause"),
    [
        (lambda step: step() or step, None),
        (lambda *_: int, "disagrees"),
        (_fail, "not permitted"),
    ],
)
@torch.inference_mode()
def test_a_graph_is_checked_and_the_plain_step_is_its_fallback(
    monkeypatch, caplog, graph_of, cause
):
    model = talkative("--moe-freq 0", 0, 36).model
    plain, captured = filled(model), filled(model)
    monkeypatch.setattr(capturing, "_graph_of", graph_of)
    with caplog.at_level(logging.WARNING):
        replay = capturing.as_graph(captured.step, captured.beams.tensors())
    assert (replay is None) == bool(cause) == bool(caplog.records)
    assert (cause or "") in caplog.text
    replay(1) if replay else captured.step()
    plain.step(), plain.step()
    assert_close(captured.beams.tensors(), plain.beams.tensors())


@torch.inference_mode()
def test_a_step_that_reads_is_not_captured(monkeypatch):
    places = filled(talkative("--moe-dispatch einsum", 0, 36).model)
    monkeypatch.setattr(capturing, "_graph_of", lambda *_: pytest.fail("it was captured"))
    assert capturing.as_graph(places.step, places.beams.tensors()) is None


def test_the_default_model_replays_without_python():
    searcher = Searcher([fixed(talkative("--moe-compile", 0, 36)).model], True, compile=True)
    search(searcher, requests(2, limit=5))
    ((_, station),) = searcher._stepper._kept
    assert list(map(type, station.step.func.replay._actions)) == [Program]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("precision", ["", "--moe-precision int8"])
def test_compiled_scores_do_not_depend_on_place_neighbours_or_workers(monkeypatch, seed, precision):
    rng, asked = random.Random(seed), requests(40, seed, longest=40, limit=60)
    models = [fixed(talkative(f"--moe-compile {precision}", seed, 36)).model]
    searcher = Searcher(models, True, compile=True)
    alone = {
        label: found for each in asked[:12] for label, found in search(searcher, [each]).items()
    }
    hold(monkeypatch, rng.choice([4, 12, 50]))
    together = search(Searcher(models, True, True, rng.choice([1, 2, 5])), rng.sample(asked, 40))
    assert len(together) == 40 and {label: together[label] for label in alone} == alone


@pytest.mark.parametrize("flags", ["", "--moe-compile"])
def test_a_nan_stays_in_its_sentence_and_leaves_its_place_clean(monkeypatch, flags):
    model = fixed(talkative(flags, 0, 37)).model
    hold(monkeypatch, 8)
    asked = requests(9)
    expected = search(Searcher([model], True, bool(flags)), asked)
    model.encoder.embed_tokens.weight.data[40] = math.nan
    poisoned = Request(-2, [40] * 14, EOS, 12, (), [0])
    actual = search(Searcher([model], True, bool(flags)), [poisoned, *asked])
    assert actual.pop(-2) == []
    assert {n: [h.words for h in actual[n]] for n in actual} == {
        n: [h.words for h in expected[n]] for n in expected
    }


def test_memory_follows_the_sentences_and_places_are_refilled(monkeypatch):
    shapes, admitted, admit = [], [], Places.admit

    def watched(places, *arguments):
        shapes.append(places.shape)
        admitted.append(int((places.beams.room > 0).sum()))
        return admit(places, *arguments)

    monkeypatch.setattr(Places, "admit", watched)
    hold(monkeypatch, 20)
    found = search(Searcher([talkative("", 0, 36).model.eval()], False), requests(30, limit=150))
    longest = max(len(each.words) for hypotheses in found.values() for each in hypotheses)
    assert max(shape.length for shape in shapes) <= max(48, 2 * longest)
    assert shapes[0] == Shape(places=5, length=48, source_length=32) and max(admitted) > 0


def test_an_error_stops_all_workers_and_torch_keeps_its_threads():
    searcher, before = Searcher([fixed(talkative("", 0, 36)).model], True, workers=3), []

    def note_the_default():
        thread = threading.Thread(target=lambda: before.append(torch.get_num_threads()))
        thread.start(), thread.join()

    note_the_default()
    with pytest.raises(RuntimeError, match="not permitted"):
        searcher.search(requests(50), RULES, 1, _fail)
    assert len(search(searcher, requests(50))) == 50
    note_the_default()
    assert before[0] == before[1]


def test_a_compiled_model_follows_new_weights():
    built, other = fixed(talkative("--moe-compile", 0, 36)), talkative("", 1, 36)
    options = Namespace(max_len_b=9)
    fast_search([built], options, batch())
    built.model.load_state_dict(other.model.state_dict())
    assert_same_hypotheses(*(fast_search([each], options, batch()) for each in (built, other)))


@torch.inference_mode()
def test_a_read_on_first_use_still_leaves_a_graph(monkeypatch):
    places, reads = filled(talkative("--moe-freq 0", 0, 36).model), [torch.ones(1)]
    monkeypatch.setattr(capturing, "_graph_of", lambda step: step() or step)

    def step():
        assert not reads or reads.pop().item()
        places.step()

    assert capturing.as_graph(step, places.beams.tensors())
    assert places.beams.steps.max() == 1


def test_a_prefix_outside_the_vocabulary_is_refused():
    searcher = Searcher([fixed(talkative("--moe-compile", 0, 36)).model], True, compile=True)
    with pytest.raises(InputError, match="prefix"):
        search(searcher, [requests(1)[0]._replace(prefix=[40])])


def test_prompts_share_shapes_and_a_large_model_gets_fewer_places():
    asked = (Request(0, [], EOS, 200, [5] * length, [0]) for length in range(1, 65))
    assert len({capacity.shape_for(request, RULES) for request in asked}) == 7
    with torch.device("meta"):
        model = build("--decoder-layers 24 --encoder-embed-dim 2048", words=999).model
    shape = capacity.fitted([model], 5, Shape(500, 48, 32), capacity.NATIVE)
    assert 2**29 < capacity.bytes_of([model], 5, shape) <= 2**30


@pytest.mark.parametrize("fault", [_fail, lambda x, *_: -x])
@torch.inference_mode()
def test_a_faulty_twin_leaves_a_graph_of_the_plain_step(monkeypatch, caplog, fault):
    model = talkative("--moe-freq 0", 0, 36).model
    plain, captured = filled(model), filled(model)
    oracles = {each.__name__: each.__wrapped__ for each in (attention.attend, attention.store)}
    twins = SimpleNamespace(layer_norm=fault, MOST_HYPOTHESES=0, **oracles)
    monkeypatch.setitem(sys.modules, "fairseq_moe.kernels.gpu", twins)
    monkeypatch.setattr(capturing, "_graph_of", lambda step: step() or step)
    capturing.as_graph(captured.step, captured.beams.tensors(), fuses=True)(1)
    plain.step(), plain.step()
    assert_close(captured.beams.tensors(), plain.beams.tensors())
    assert len(caplog.records) == 1 and "does without fusing" in caplog.text
