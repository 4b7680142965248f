import copy

import pytest
import torch
from omegaconf import OmegaConf
from torch.testing import assert_close

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels import decoding_weights, hardware
from fairseq_moe.kernels.grouped_linear import grouped_linear
from tests.support.models import batch, build


@pytest.fixture(autouse=True)
def every_matrix_is_large(monkeypatch):
    monkeypatch.setattr(decoding_weights, "LARGE_MATRIX", 1)


def frozen_model(flags="", model=None, **common):
    cfg = {"generation": {}, "common": {"fp16": False, "bf16": False} | common, "model": model}
    result = build(flags).model
    result.prepare_for_inference_(OmegaConf.create(cfg))
    return result


@torch.no_grad()
def logits(model):
    model.eval()
    return model(**batch()["net_input"])[0]


def test_packed_weights_follow_every_change_of_the_model():
    model, other = frozen_model(), build(seed=1).model
    assert_close(logits(model), logits(build().model))
    model.load_state_dict(other.state_dict())
    assert_close(logits(model), logits(other))
    assert_close(logits(copy.deepcopy(model)), logits(other))
    assert_close(logits(model.half().float()), logits(other.half().float()))


@pytest.mark.parametrize("onednn", [hardware.ONEDNN, False])
def test_int8_is_close_and_no_row_affects_another(monkeypatch, onednn):
    monkeypatch.setattr(hardware, "ONEDNN", onednn)
    rows, weight, bias = torch.randn(60, 64), torch.randn(4, 24, 64), torch.randn(4, 24)
    rows[0], weight[0, 0], rows[1] = 1, 1, 0  # The largest sum, and no signal.
    sizes, int8 = [37, 0, 1, 19], decoding_weights.Int8Weights(weight)
    actual, expected = int8(rows, None, bias, sizes), grouped_linear(rows, weight, bias, sizes)
    assert ((actual - expected).norm(dim=1) <= 0.03 * expected.norm(dim=1)).all()
    rows[2] *= 1000
    assert torch.equal(int8(rows, None, bias, sizes)[3:], actual[3:])


def test_int8_experts_take_a_quarter_of_the_memory():
    model = frozen_model("--moe-precision int8")
    layer = model.encoder.layers[1].moe_layer.experts.fc1
    assert layer.weight.untyped_storage().nbytes() == 0
    assert sum(m.numel() * m.element_size() for m in layer.for_decoding.matrices) == 4 * 48 * 32
    assert_close(logits(model), logits(build().model), atol=0.15, rtol=0)


def test_bf16_is_chosen_by_the_decoding_command_and_not_by_the_training_run():
    assert logits(frozen_model(bf16=True)).dtype == torch.bfloat16
    assert logits(frozen_model("--moe-precision bf16")).dtype == torch.bfloat16
    assert logits(frozen_model(model={"moe_router": "softmax"}, bf16=True)).dtype == torch.float32
    with pytest.raises(SettingError, match="contradicts"):
        frozen_model("--moe-precision int8", fp16=True)
    built = build("--moe-precision int8")
    with pytest.raises(SettingError, match="for translating"):
        built.criterion(built.model, batch())
