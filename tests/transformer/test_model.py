import copy
import gc
import pickle
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from fairseq import models
from torch.testing import assert_close

from fairseq_moe import balance_loss
from fairseq_moe.compat.patching import REGISTRY
from fairseq_moe.transformer.layout import Layout
from tests.support.commands import MOE, STOCK
from tests.support.models import PAD, batch, build, loss_and_gradients, parse, sentences

both_dispatches = pytest.mark.parametrize("dispatch", ["sorted", "einsum"])
PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"


@pytest.mark.parametrize(
    "flags",
    [
        "",
        PRE_NORM,
        f"{PRE_NORM} --no-decoder-final-norm --activation-fn gelu",
        "--encoder-learned-pos --decoder-learned-pos --layernorm-embedding --no-scale-embedding",
        "--no-token-positional-embeddings --activation-fn gelu_accurate",
        "--decoder-embed-dim 24 --decoder-output-dim 20 --decoder-ffn-embed-dim 7",
        "--decoder-attention-heads 4 --share-decoder-input-output-embed --activation-fn tanh",
    ],
)
@pytest.mark.parametrize("left_target", [False, True])
def test_dense_model_is_the_stock_model(flags, left_target):
    def unshared(model):
        return model.replace("--share-all-embeddings", "") if flags else model

    with REGISTRY.undone():
        stock = build(flags, unshared(STOCK))
    ours = build(f"{flags} --moe-freq 0", unshared(MOE))
    initial = dict(stock.model.named_parameters())
    for name, parameter in ours.model.named_parameters():
        assert torch.equal(parameter, initial[name]), "the same seed gives the same weights"
    for parameter in stock.model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.model.load_state_dict(stock.model.state_dict())

    sample = batch(left_target=left_target)
    real = sample["target"] != PAD
    for options in ({}, {"alignment_layer": 0, "alignment_heads": 1}):
        with REGISTRY.undone():
            expected, stock_extra = stock.model(**sample["net_input"], **options)
        logits, extra = ours.model(**sample["net_input"], **options)
        if left_target:  # Stock attention gives NaN to a query that can see only padding.
            real = real & expected.isfinite().all(-1)
        assert_close(logits[real], expected[real], atol=2e-5, rtol=1e-4)
        assert_close(extra["attn"][0][real], stock_extra["attn"][0][real])
        assert len(extra["inner_states"]) == len(stock_extra["inner_states"])
    if not left_target:
        actual, wanted = loss_and_gradients(ours, sample), loss_and_gradients(stock, sample)
        assert_close(actual[:2], wanted[:2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("arch", "stock"),
    [
        ("moe_transformer", "transformer"),
        ("moe_transformer_iwslt_de_en", "transformer_iwslt_de_en"),
        ("moe_transformer_big", "transformer_vaswani_wmt_en_de_big"),
    ],
)
def test_named_sizes_are_those_of_fairseq(arch, stock):
    ours, theirs = (vars(parse(model=f"--arch {name}")) for name in (arch, stock))
    assert {key for key in theirs if ours[key] != theirs[key]} == {"arch"}


@pytest.mark.parametrize(
    ("flags", "encoder", "decoder"),
    [
        ("", [1, 3], [1, 3]),
        ("--moe-freq 1", [0, 1, 2, 3], [0, 1, 2, 3]),
        ("--moe-freq 0", [], []),
        ("--moe-freq 0 --encoder-moe-freq 3", [2], []),
        ("--encoder-moe-freq 0 --decoder-moe-freq 4", [], [3]),
        ("--encoder-moe-layers 3,0", [0, 3], [1, 3]),
        ("--moe-freq 0 --decoder-moe-layers 0", [], [0]),
        ("--encoder-moe-layers 0,3 --encoder-layers-to-keep 1,2,3", [2], [1, 3]),
    ],
)
def test_which_layers_have_experts(flags, encoder, decoder):
    built = build(f"--encoder-layers 4 --decoder-layers 4 --moe-expert-ffn-dim 10 {flags}")
    names = [f"encoder.layers.{i}" for i in encoder] + [f"decoder.layers.{i}" for i in decoder]
    state = built.model.state_dict()
    shapes = {key: value.shape for key, value in state.items() if "experts.fc1.weight" in key}
    assert shapes == {f"{name}.moe_layer.experts.fc1.weight": (4, 10, 32) for name in names}
    log = loss_and_gradients(built, batch())[2]
    assert ("moe_gate_loss" in log) == bool(names)
    built.criterion.reduce_metrics([log])


@both_dispatches
@pytest.mark.parametrize("flags", ["", f"{PRE_NORM} --decoder-learned-pos"])
def test_step_by_step_logits_follow_reordered_hypotheses(dispatch, flags):
    model, inputs = build(f"--moe-dispatch {dispatch} {flags}").model.eval(), batch()["net_input"]
    tokens = inputs["prev_output_tokens"]
    with torch.no_grad():
        expected = model(**inputs)[0]
        encoder_out, state = model.encoder(inputs["src_tokens"]), {}
        for step in range(tokens.size(1)):
            order = torch.randperm(len(tokens))
            tokens, expected = tokens[order], expected[order]
            model.decoder.reorder_incremental_state_scripting(state, order)
            encoder_out = model.encoder.reorder_encoder_out(encoder_out, order)
            logits = model.decoder(tokens[:, : step + 1], encoder_out, state)[0]
            real = tokens[:, step] != PAD
            assert_close(logits[real, 0], expected[real, step], atol=2e-5, rtol=1e-4)


@both_dispatches
def test_later_target_tokens_leave_earlier_logits_alone(dispatch):
    model, inputs = build(f"--moe-dispatch {dispatch}").model, batch()["net_input"]
    before = model(**inputs)[0]
    inputs["prev_output_tokens"][:, 3:] = 7
    assert_close(model(**inputs)[0][:, :3], before[:, :3])


@pytest.mark.parametrize("layout", ["--moe-dispatch einsum", "--checkpoint-activations"])
def test_tied_router_logits_give_one_choice_and_one_count(layout):
    results = []
    for flags in ("", layout):
        built = build(f"--moe-capacity-factor 1 {flags}")
        built.model.encoder.layers[1].moe_layer.router.weight.data.zero_()
        results.append(loss_and_gradients(built, batch()))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    log = results[1][2]
    assert log["moe_dropped"] > 0 and log["_moe_load"].sum() == 2 * log["moe_tokens"]


def test_balancing_loss_alone_trains_the_router_under_activation_checkpointing():
    def router_gradient(flags):
        model = build(flags).model
        routings = model(**batch()["net_input"])[1]["routings"]
        balance_loss(routings["decoder.layers.1"]).backward()
        return model.decoder.layers[1].moe_layer.router.weight.grad

    assert router_gradient("").abs().max() > 0.01
    assert_close(router_gradient("--checkpoint-activations"), router_gradient(""))


@both_dispatches
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("flags", ["", "--checkpoint-activations"])
def test_gradients_under_autocast_follow_those_in_fp32(dispatch, dtype, flags):
    built, sample = build(f"--moe-dispatch {dispatch} {flags}"), batch()
    exact, exact_gradients, _ = loss_and_gradients(built, sample)
    built.model.zero_grad()
    with torch.autocast("cpu", dtype):
        loss = built.criterion(built.model, sample)[0]
    loss.backward()
    assert_close(loss, exact, atol=0, rtol=0.01)
    actual = torch.cat([p.grad.flatten() for p in built.model.parameters()])
    expected = torch.cat([gradient.flatten() for gradient in exact_gradients.values()])
    assert torch.cosine_similarity(actual, expected, 0) > 0.99


def test_layerdrop_skips_layers_at_its_rate_and_keeps_the_log_shape():
    built, sample = build("--encoder-layerdrop 0.7 --decoder-layerdrop 0.7"), batch()
    results = [loss_and_gradients(built, sample, seed) for seed in range(60)]
    ran = torch.stack([log["_moe_load"].any(1) for _, _, log in results])
    assert 0.15 < ran.float().mean() < 0.45
    assert not ran.any(1).all()
    assert len({tuple(log) for _, _, log in results}) == 1
    assert all(loss.isfinite() for loss, _, _ in results)
    assert len(built.model.eval()(**sample["net_input"])[1]["routings"]) == 2


def test_forwards_without_a_criterion_leave_nothing_behind():
    def live_tensors():
        gc.collect()
        return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())

    model, inputs = build().model, batch()["net_input"]
    model(**inputs)
    before = live_tensors()
    for _ in range(200):
        model(**inputs)
    assert live_tensors() <= before
    assert_close(copy.deepcopy(model)(**inputs)[0], model(**inputs)[0])


def test_retained_dropout_acts_in_evaluation():
    model, inputs = build("--dropout 0.3").model, batch()["net_input"]
    model.make_generation_fast_(retain_dropout=True, retain_dropout_modules=["TransformerDecoder"])
    assert not torch.allclose(model(**inputs)[0], model(**inputs)[0])
    assert_close(*(model.encoder(inputs["src_tokens"])["encoder_out"] for _ in range(2)))


@pytest.mark.parametrize(("name", "gate"), [("swiglu", F.silu), ("geglu", F.gelu)])
@torch.no_grad()
def test_gated_networks_follow_their_formula_dense_and_expert_alike(name, gate):
    def formula(x, weight1, bias1, weight2, bias2):
        hidden = gate(F.linear(x, weight1[:48], bias1[:48])) * F.linear(x, weight1[48:], bias1[48:])
        return F.linear(hidden, weight2, bias2)

    (dense, sparse), x = build(f"--activation-fn {name}").model.encoder.layers, torch.randn(7, 32)
    parts = *dense.fc1.parameters(), *dense.fc2.parameters()
    assert_close(dense.fc2(dense.activation(dense.fc1(x))), formula(x, *parts))
    output, routing = sparse.moe_layer(x)
    for token, experts, weights, actual in zip(
        x, routing.choices, routing.weights, output, strict=True
    ):
        each = [
            formula(token, *(p[e] for p in sparse.moe_layer.experts.parameters())) for e in experts
        ]
        assert_close(actual, weights @ torch.stack(each))


def test_the_model_runs_with_no_fairseq_from_its_config_and_weights():
    model, inputs = build("--moe-route-by sentence").model.eval(), batch()["net_input"]
    source, previous = inputs["src_tokens"], inputs["prev_output_tokens"]
    expected = model(**inputs)[0][previous != PAD].detach()
    job = pickle.dumps((model.config, model.state_dict(), source, previous, expected))
    code = """
import pickle, sys, torch
from fairseq_moe.transformer.model import Transformer
config, weights, source, previous, expected = pickle.load(sys.stdin.buffer)
model = Transformer(config).eval()
model.load_state_dict(weights)
torch.testing.assert_close(model(source, previous), expected)
assert "fairseq" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], input=job, check=True)


def test_a_training_batch_finds_its_real_tokens_once_for_each_side(monkeypatch):
    monkeypatch.setattr(Layout, "of", Mock(wraps=Layout.of))
    unpack, widths = Layout.unpack, []
    monkeypatch.setattr(Layout, "unpack", lambda *a: widths.append(a[2:]) or unpack(*a))
    loss_and_gradients(build(), batch())
    assert Layout.of.call_count == 2
    assert set(widths) == {(2, -1)}  # Only into the heads of attention.


def test_building_leaves_the_callers_settings_alone():
    built = build()
    args = parse("--encoder-layers-to-keep 1 --moe-kernel torch --offload-activations")
    before = copy.deepcopy(args)
    assert len(models.build_model(args, built.task).encoder.layers) == 1
    assert args == before


def test_in_bf16_each_gradient_of_a_large_batch_is_close_to_that_in_fp32():
    """Without experts, whose choice would follow the rounding."""
    flags = "--moe-freq 0 --decoder-learned-pos --layernorm-embedding --activation-fn tanh"
    built, sample = build(flags, words=4), batch(sentences(3000, longest=5, words=4))
    expected = loss_and_gradients(built, sample)[1]
    built.model.zero_grad()
    built.model.bfloat16()
    for name, actual in loss_and_gradients(built, sample)[1].items():
        if "norm" in name or "embed" in name:
            assert (actual - expected[name]).norm() < 0.05 * expected[name].norm(), name
