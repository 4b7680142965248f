"""`--moe-train-only`."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fairseq_moe.errors import SettingError
from tests.support.models import batch, build


def gradients_and_work(flags, dtype):
    built = build(f"--moe-shared-experts 1 {flags}")
    loss = built.criterion(built.model.to(dtype), batch())[0]
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    found = {name: each.grad for name, each in built.model.named_parameters()}
    return {
        name: grad for name, grad in found.items() if grad is not None
    }, counter.get_total_flops()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("part", "names"),
    [
        ("experts", ("experts", "shared")),
        ("routers", ("router",)),
        ("embeddings", ("embed_tokens",)),
    ],
)
def test_a_part_gets_its_gradients_and_the_rest_cost_no_products(part, names, dtype):
    (whole, most), (own, less) = (
        gradients_and_work(f, dtype) for f in ("", f"--moe-train-only {part}")
    )
    expected = {key: whole[key] for key in whole if set(names) & set(key.split("."))}
    assert_close(own, expected, atol=20 * torch.finfo(dtype).eps, rtol=0.002)
    assert less < 0.7 * most


@pytest.mark.parametrize(
    ("flags", "cause"), [("expert", "cannot hold expert;"), ("routers --moe-freq 0", "no routers")]
)
def test_a_part_that_does_not_exist_is_refused(flags, cause):
    with pytest.raises(SettingError, match=cause):
        build(f"--moe-train-only {flags}")
