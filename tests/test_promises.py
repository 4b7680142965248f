"""What holds for every router, method and dispatch."""

from argparse import Namespace

import pytest
import torch
from torch.testing import assert_close

from tests.support.commands import LM_ARCH
from tests.support.models import batch, build, loss_and_gradients, sentences
from tests.support.searches import assert_same_hypotheses, both_searches, talkative

PLAIN = [
    "",
    "--activation-fn swiglu --moe-shared-experts 1 --moe-cmr",
    "--activation-fn geglu --encoder-moe-layers 0 --decoder-moe-layers 0,1",
    "--moe-expert-groups 2 --moe-router sigmoid --moe-bias-update-rate 0.01",
    "--moe-expert-count 6 --moe-expert-groups 3 --moe-top-groups 2 --moe-router balanced",
    LM_ARCH,
    f"{LM_ARCH} --moe-router hash --activation-fn swiglu --decoder-learned-pos --decoder-moe-layers 0",
    "--moe-router cosine --moe-z-loss-wt 0.01",
    "--moe-router sigmoid --moe-bias-update-rate 0.01",
    "--moe-router hash",
    "--moe-router balanced",
    "--moe-router expert_choice --decoder-moe-freq 0",
    "--moe-route-by sentence",
    "--moe-balance-scope update --moe-shared-experts 1",
    "--moe-capacity-factor 0.8 --moe-batch-prioritized-routing",
    "--moe-cmr --cmr-gate-loss-wt 0.1 --cmr-gate-loss-p 0.8",
]
RANDOM = [
    "--moe-balance-loss load_importance",
    "--moe-gate-noise 2 --moe-second-expert-policy sampling",
    "--moe-expert-groups 2 --moe-second-expert-policy sampling",
    "--moe-second-expert-policy random --moe-normalize-gate-prob-before-dropping",
    "--moe-eom 0.2 --moe-fom 0.2 --moe-cmr --cmr-gate-drop 0.2",
]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
pytestmark = pytest.mark.parametrize("method", PLAIN + RANDOM)
both_dispatches = pytest.mark.parametrize("dispatch", ["sorted", "einsum"])


@both_dispatches
def test_padding_is_invisible(method, dispatch):
    built = build(f"{method} --moe-dispatch {dispatch}")
    expected = loss_and_gradients(built, batch())
    for left, width in ((False, 14), (True, 59)):
        padded = batch(left_source=left, left_target=left, width=width)
        assert_close(loss_and_gradients(built, padded), expected, **CLOSE)


@both_dispatches
@torch.no_grad()
def test_evaluation_draws_nothing_and_reads_one_sentence_and_no_future(method, dispatch):
    built, pairs = build(f"{method} --moe-dispatch {dispatch} --dropout 0.3"), sentences(64)
    model, sample, random_state = built.model.eval(), batch(pairs), torch.get_rng_state()
    for layer in model.moe_layers().values():  # A skewed router would overfill its favourite.
        for weight in layer.router.parameters():
            weight[0] *= 5
    together = model(**built.inputs(sample))[0]
    for row, index in enumerate(sample["id"][:3]):
        inputs, state = batch([pairs[index]])["net_input"], {}
        encoder_out = model.config.encoder and model.encoder(inputs["src_tokens"])
        tokens = inputs["prev_output_tokens"]
        for step in range(tokens.size(1)):
            logits = model.decoder(tokens[:, : step + 1], encoder_out, state)[0]
            assert_close(logits[0, 0], together[row, step], **CLOSE)
    assert torch.equal(torch.get_rng_state(), random_state)


@both_dispatches
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_precision_is_safe(method, dispatch, dtype, autocast):
    built = build(f"{method} --moe-dispatch {dispatch}")
    exact = loss_and_gradients(built, batch())[0]
    built.model.to(torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        loss, gradients, log = loss_and_gradients(built, batch())
        logits, extra = built.model(**built.inputs(batch()))
    assert (logits.dtype, log["_moe_load"].dtype) == (dtype, torch.int64)
    assert_close(loss, exact, atol=0, rtol=0.02)
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    for routing in extra["routings"].values():
        dtypes = {value.dtype for value in vars(routing).values() if value is not None}
        assert dtypes == {torch.float32, torch.int64}


@both_dispatches
def test_devices_follow_the_input_and_every_weight_gets_a_gradient(method, dispatch):
    built, sample = build(method), batch()
    assert len(loss_and_gradients(built, sample)[1]) == len(list(built.model.parameters()))
    built = build(f"{method} --moe-dispatch {dispatch} --dropout 0.1 --decoder-layerdrop 0.1")
    expected = loss_and_gradients(built, sample)
    with torch.device("meta"):
        assert_close(loss_and_gradients(built, sample), expected)


@pytest.mark.parametrize(
    "layout", ["--moe-dispatch einsum", "--checkpoint-activations", "--offload-activations"]
)
def test_layout_is_a_run_time_choice(method, layout):
    if "activations" in layout:
        method += " --dropout 0.2 --attention-dropout 0.2 --activation-dropout 0.2"
    other, plain = build(f"{method} {layout}"), build(method)
    assert_close(other.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    assert_close(loss_and_gradients(other, batch()), loss_and_gradients(plain, batch()), **CLOSE)


def test_the_fast_search_agrees(method):
    assert_same_hypotheses(
        *both_searches([talkative(method, 1, 36)], Namespace(max_len_b=12), batch())
    )
