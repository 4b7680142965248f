"""The repairs, seen through stock `--arch transformer` and through plain Python."""

import subprocess
import sys

from tests.support.commands import STOCK, generate, train
from tests.support.models import parse


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_the_startup_hook_imports_nothing():
    code = """
import sys
hook = sys.modules["_fairseq_moe_startup"]
print(hook.__name__, {"dataclasses", "fairseq_moe", "torch"} & set(sys.modules))
"""
    assert python(code).strip() == "_fairseq_moe_startup set()"


def test_the_startup_hook_leaves_other_dataclasses_alone():
    code = """
import dataclasses, hydra.conf
@dataclasses.dataclass
class Mine:
    x: int = 0
print(Mine.__hash__)
"""
    assert python(code).strip() == "None"


def test_stock_transformer_trains_in_bf16_and_decodes_padded_batches(data, tmp_path):
    train(data, tmp_path, "--bf16 --max-update 30 --disable-validation", STOCK)
    checkpoint = tmp_path / "checkpoint_last.pt"
    stock = generate(data, checkpoint, "--batch-size 64")
    assert stock.translations == generate(data, checkpoint, "--batch-size 1").translations

    as_ours = "{'_name': 'moe_transformer', 'arch': 'moe_transformer', 'moe_freq': 0}"
    ours = generate(data, checkpoint, f'--batch-size 64 --model-overrides "{as_ours}"')
    assert ours.translations == stock.translations


def test_only_tpu_asks_for_a_tpu():
    assert not parse("--bf16").tpu
    assert parse("--bf16 --tpu").tpu
