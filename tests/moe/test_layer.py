import copy
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_moe import MoEConfig, MoELayer, balance_loss, z_loss
from fairseq_moe.errors import SettingError
from fairseq_moe.moe import dispatch as dispatch_module
from tests.support.reference import gradients, reference_expert, reference_moe

both_dispatches = pytest.mark.parametrize("dispatch", ["sorted", "einsum"])
half_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def make(width=8, hidden=12, **settings):
    return MoELayer(width, hidden, MoEConfig(**settings))


def collapse(layer, expert):
    """Make every token of positive numbers choose one expert first."""
    with torch.no_grad():
        layer.router.weight.zero_()[expert] = 10


@both_dispatches
@pytest.mark.parametrize("seed", range(16))
def test_matches_the_reference_in_outputs_and_gradients(dispatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    top_k = seed % 4 + 1
    layer = make(
        rng.choice([3, 8, 17]),
        rng.choice([1, 12, 31]),
        expert_count=rng.randint(top_k, 9),
        top_k=top_k,
        capacity_factor=[0, 0.3, 1.0, 0][seed // 4],
        dispatch=dispatch,
    )
    tokens = torch.randn(rng.choice([1, 7, 60, 129, 260]), layer.router.weight.size(1))
    inputs = [tokens.requires_grad_(), *layer.parameters()]
    actual, expected = layer(tokens)[0], reference_moe(layer, tokens)
    assert_close(actual, expected)
    assert_close(gradients(actual, *inputs), gradients(expected, *inputs), atol=5e-5, rtol=1e-4)


@both_dispatches
@pytest.mark.parametrize("columns", [0, 5, 50])
@pytest.mark.parametrize("left", [True, False])
def test_padding_is_invisible(dispatch, columns, left):
    layer, x = make(dispatch=dispatch, capacity_factor=0.8), torch.randn(3, 6, 8)
    real = slice(columns, None) if left else slice(6)
    padded = torch.full((3, 6 + columns, 8), torch.nan)
    padded[:, real] = x
    mask = padded[..., 0].isnan()
    (expected, plain), (actual, routing) = layer(x), layer(padded, mask)
    assert_close(actual[:, real], expected)
    assert not actual[mask].any()
    assert_close(vars(routing), vars(plain))
    assert_close(
        gradients(actual[:, real] + balance_loss(routing), *layer.parameters()),
        gradients(expected + balance_loss(plain), *layer.parameters()),
    )


@both_dispatches
def test_a_batch_of_only_padding_gives_zeros_and_zero_gradients(dispatch):
    layer = make(dispatch=dispatch, capacity_factor=1.0)
    output, routing = layer(torch.randn(2, 3, 8), torch.ones(2, 3, dtype=torch.bool))
    (output.sum() + balance_loss(routing) + z_loss(routing)).backward()
    assert not output.any()
    assert not any(parameter.grad.any() for parameter in layer.parameters())


@both_dispatches
def test_capacity_drops_an_exact_count_and_only_in_training(dispatch):
    layer = make(expert_count=4, top_k=1, capacity_factor=1.5, dispatch=dispatch)
    collapse(layer, 2)
    tokens = torch.rand(40, 8) + 0.1
    assert layer(tokens)[0].any(1).tolist() == [True] * 15 + [False] * 25
    assert layer.eval()(tokens)[0].any(1).all()


@both_dispatches
@half_dtypes
def test_half_precision_routes_in_fp32_and_tracks_the_reference(dispatch, dtype):
    layer, tokens = make(dispatch=dispatch).to(dtype), torch.randn(150, 8).to(dtype)
    exact = copy.deepcopy(layer).float()
    output, routing = layer(tokens)
    assert output.dtype == dtype
    assert routing.choices.dtype == torch.int64
    assert_close(routing.logits, tokens.float() @ exact.router.weight.T)
    expected, error = reference_moe(exact, tokens.float()), 4 * torch.finfo(dtype).eps
    assert_close(output.float(), expected, atol=error, rtol=error)
    pairs = gradients(output, *layer.parameters()), gradients(expected, *exact.parameters())
    for actual, wanted in zip(*pairs, strict=True):
        assert actual.dtype == dtype
        assert (actual - wanted).norm() < 8 * error * wanted.norm()


@both_dispatches
@half_dtypes
def test_autocast_gives_the_dtype_of_a_dense_network(dispatch, dtype):
    layer, tokens = make(dispatch=dispatch), torch.randn(20, 8)
    with torch.autocast("cpu", dtype):
        output, routing = layer(tokens)
        losses = balance_loss(routing), z_loss(routing)
        assert output.dtype == torch.nn.Linear(8, 8)(tokens).dtype == dtype
    assert_close(routing.logits, layer(tokens)[1].logits, atol=0, rtol=0)
    assert {loss.dtype for loss in losses} == {torch.float32}
    for gradient in gradients(output, *layer.parameters()):
        assert gradient.dtype == torch.float32
        assert gradient.isfinite().all() and gradient.any()


@half_dtypes
@pytest.mark.parametrize("autocast", [False, True])
def test_einsum_masks_have_the_dtype_of_the_activations(monkeypatch, dtype, autocast):
    seen, einsum = [], dispatch_module.einsum

    def spy(equation, activations, mask):
        seen.append((equation, activations.dtype, mask.dtype))
        return einsum(equation, activations, mask)

    monkeypatch.setattr(dispatch_module, "einsum", spy)
    stored = torch.float32 if autocast else dtype
    with torch.autocast("cpu", dtype, enabled=autocast):
        make(dispatch="einsum").to(stored)(torch.randn(9, 8, dtype=stored))
    assert seen == [("bnd,bnec->ebcd", dtype, dtype), ("ebcd,bnec->bnd", dtype, dtype)]


@both_dispatches
@half_dtypes
def test_70000_tokens_for_one_expert_keep_their_own_slots(dispatch, dtype):
    layer = make(4, 4, expert_count=2, top_k=1, capacity_factor=2.0, dispatch=dispatch)
    collapse(layer, 1)
    layer, tokens = layer.to(dtype), (torch.rand(70_000, 4) + 1).to(dtype)
    output, routing = layer(tokens)
    assert (routing.assignments == 1).sum() == 70_000
    assert balance_loss(routing).item() == pytest.approx(140_000)
    assert_close(output[-300:], layer(tokens[-300:])[0])


@both_dispatches
def test_memory_grows_linearly_with_the_batch(dispatch):
    class Allocated(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements += result.numel() if torch.is_tensor(result) else 0
            return result

    layer, tokens, totals = make(dispatch=dispatch), torch.randn(1024, 8), []
    for repeats in (1, 10):
        with Allocated() as allocated:
            layer(tokens.repeat(repeats, 1))[0].sum().backward()
        totals.append(allocated.elements)
    assert totals[1] <= 10.5 * totals[0]


@both_dispatches
def test_top_1_router_learns_without_an_auxiliary_loss(dispatch):
    layer = make(top_k=1, dispatch=dispatch)
    assert gradients(layer(torch.randn(20, 8))[0], layer.router.weight)[0].abs().max() > 1e-3


@both_dispatches
def test_input_is_left_unchanged(dispatch):
    tokens = torch.randn(20, 8)
    original = tokens.clone()
    make(dispatch=dispatch, capacity_factor=0.5)(tokens)
    assert torch.equal(tokens, original)


@both_dispatches
def test_idle_experts_get_a_zero_gradient(dispatch):
    layer = make(top_k=1, dispatch=dispatch)
    collapse(layer, 3)
    layer(torch.rand(5, 8))[0].sum().backward()
    assert layer.experts.fc2.weight.grad.flatten(1).any(1).tolist() == [e == 3 for e in range(8)]


def test_experts_differ_and_have_the_spread_of_a_dense_network():
    weight = make(64, 256).experts.fc1.weight
    assert not torch.equal(weight[0], weight[1])
    assert_close(weight[0].std(), torch.nn.Linear(64, 256).weight.std(), atol=0, rtol=0.03)


def test_router_and_losses_stay_on_the_device_of_their_input():
    layer = make(capacity_factor=1.0)
    layer(torch.randn(5, 8))
    routing = layer.to("meta").router(torch.empty(5, 8, device="meta"))
    results = [
        routing.logits,
        routing.assignments,
        routing.weights,
        balance_loss(routing),
        z_loss(routing),
    ]
    assert all(result.is_meta for result in results)


@both_dispatches
def test_other_default_dtype_and_device(dispatch):
    torch.set_default_dtype(torch.bfloat16)
    try:
        layer, tokens = make(dispatch=dispatch, capacity_factor=1.0), torch.randn(20, 8)
        with torch.device("meta"):
            assert make().router.weight.is_meta
            output, routing = layer(tokens)
            loss = balance_loss(routing)
            (output.sum() + loss).backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert loss.dtype == torch.float32
    assert_close(output, layer(tokens)[0])


@both_dispatches
@pytest.mark.parametrize(
    "settings", [{}, {"balance_loss": "load_importance"}, {"capacity_factor": 9}]
)
def test_a_choice_of_no_expert_has_no_weight(dispatch, settings):
    layer, tokens = make(expert_count=4, dispatch=dispatch, **settings), torch.randn(9, 8)
    layer.router.choose = lambda scores, hints: torch.tensor([[1, 4]] * 8 + [[4, 4]])
    output, routing = layer(tokens)
    assert routing.weights.tolist() == [[1, 0]] * 8 + [[0, 0]]
    assert_close(
        output[:8], torch.stack([reference_expert(layer.experts, 1, t) for t in tokens[:8]])
    )
    assert not output[8].any() and balance_loss(routing).isfinite()


@both_dispatches
@pytest.mark.parametrize("router", ["softmax", "sigmoid", "cosine", "balanced", "expert_choice"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 60_000])
def test_a_nan_or_an_overflow_stays_in_its_sentence(dispatch, router, bad):
    layer, x = make(dispatch=dispatch, router=router).half().eval(), torch.randn(3, 5, 8).half()
    layer.experts.fc1.weight.data.abs_().mul_(4)  # So that 60,000 overflows inside an expert.
    clean = layer(x)[0]
    x[1] = bad
    output = layer(x)[0]
    assert_close(output[[0, 2]], clean[[0, 2]])
    assert not output[1].isfinite().all()


def test_a_layer_in_plain_torch_balances_through_update_balance():
    layer = make(expert_count=4, top_k=1, bias_update_rate=0.01, balance_scope="update")
    layer.router.weight.data[0] += 0.1
    tokens = torch.randn(400, 8) + 1
    before = layer(tokens)[1].choices.flatten().bincount()
    for _ in range(100):
        layer.update_balance(*(layer(half)[1] for half in tokens.chunk(2)))
    after = layer(tokens)[1].choices.flatten().bincount()
    assert before.max() > 160 and after.max() < 125
    assert_close(layer.router.balance.share, after / 400, atol=0.06, rtol=0)


@both_dispatches
def test_tracing_and_quantising_name_the_supported_way(dispatch):
    layer, tokens = make(dispatch=dispatch).eval(), torch.randn(9, 8)
    with pytest.raises(SettingError, match=r"torch\.compile"):
        torch.jit.trace(layer, tokens)
    with pytest.raises(SettingError, match="moe_precision='int8'"):
        torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(layer))
    compiled = torch.compile(layer, backend="eager")
    for x in (tokens, torch.randn(40, 8)):
        assert_close(compiled(x)[0], layer(x)[0])
