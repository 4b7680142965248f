import copy
import gc

import pytest
import torch
from torch.testing import assert_close

from fairseq_moe import balance_loss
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

    stock, ours = build(flags, unshared(STOCK)), build(f"{flags} --moe-freq 0", unshared(MOE))
    initial = dict(stock.model.named_parameters())
    for name, parameter in ours.model.named_parameters():
        assert torch.equal(parameter, initial[name]), "the same seed gives the same weights"
    for parameter in stock.model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    state = stock.model.state_dict()
    state.pop("decoder.embed_positions._float_tensor", None)  # As later fairseq versions do.
    ours.model.load_state_dict(state)

    sample = batch(left_target=left_target)
    real = sample["target"] != PAD
    for options in ({}, {"alignment_layer": 0, "alignment_heads": 1}):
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
@pytest.mark.parametrize("width", [14, 59])
@pytest.mark.parametrize("left", [True, False])
def test_padding_changes_no_loss_gradient_or_statistic(dispatch, width, left):
    built = build(f"--moe-dispatch {dispatch} --moe-capacity-factor 0.9 --moe-z-loss-wt 0.1")
    padded = batch(left_source=left, left_target=left, width=width)
    actual, expected = loss_and_gradients(built, padded), loss_and_gradients(built, batch())
    assert expected[2]["moe_dropped"] > 0
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@both_dispatches
def test_evaluation_depends_on_the_sentence_alone(dispatch):
    model = build(f"--moe-dispatch {dispatch} --moe-capacity-factor 0.2 --dropout 0.3").model.eval()
    for name, parameter in model.named_parameters():
        if name.endswith("router.weight"):
            parameter.data[0] *= 20
    pairs, random_state = sentences(64), torch.get_rng_state()
    sample = batch(pairs)
    together = model(**sample["net_input"])[0]
    for row, index in enumerate(sample["id"][:8]):
        alone = model(**batch([pairs[index]])["net_input"])[0][0]
        assert_close(together[row, : len(alone)], alone, atol=2e-5, rtol=1e-4)
    assert torch.equal(torch.get_rng_state(), random_state)


@both_dispatches
@pytest.mark.parametrize("flags", ["", f"{PRE_NORM} --decoder-learned-pos"])
def test_step_by_step_logits_equal_teacher_forced_ones(dispatch, flags):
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


@pytest.mark.parametrize(
    "layout", ["--moe-dispatch einsum", "--checkpoint-activations", "--offload-activations"]
)
@pytest.mark.parametrize("tied", [False, True])
def test_layout_changes_neither_results_nor_checkpoint(layout, tied):
    flags = "--moe-capacity-factor 1 --moe-z-loss-wt 0.01"
    if "activations" in layout:
        flags += " --dropout 0.2 --attention-dropout 0.2 --activation-dropout 0.2"
    plain, other = build(flags), build(f"{flags} {layout}")
    for built in (plain, other) if tied else ():
        built.model.encoder.layers[1].moe_layer.router.weight.data.zero_()
    assert_close(other.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    actual, expected = loss_and_gradients(other, batch()), loss_and_gradients(plain, batch())
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert actual[2]["_moe_load"].sum() == 2 * actual[2]["moe_tokens"]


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
def test_model_trains_under_autocast(dispatch, dtype, flags):
    built, sample = build(f"--moe-dispatch {dispatch} {flags}"), batch()
    exact, exact_gradients, _ = loss_and_gradients(built, sample)
    built.model.zero_grad()
    with torch.autocast("cpu", dtype):
        loss = built.criterion(built.model, sample)[0]
        logits, extra = built.model(**sample["net_input"])
    loss.backward()
    assert (loss.dtype, logits.dtype) == (torch.float32, dtype)
    assert {routing.logits.dtype for routing in extra["routings"].values()} == {torch.float32}
    assert_close(loss, exact, atol=0, rtol=0.01)
    actual = torch.cat([p.grad.flatten() for p in built.model.parameters()])
    expected = torch.cat([gradient.flatten() for gradient in exact_gradients.values()])
    assert torch.cosine_similarity(actual, expected, 0) > 0.99


@both_dispatches
def test_no_tensor_is_made_on_the_default_device(dispatch):
    built = build(f"--moe-dispatch {dispatch} --dropout 0.1 --encoder-layerdrop 0.1")
    sample = batch()
    expected = loss_and_gradients(built, sample)
    with torch.device("meta"):
        assert_close(loss_and_gradients(built, sample), expected)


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
