"""A checkpoint of each released format, trained on the demo's synthetic corpus. Never rewrite one."""

import math
from pathlib import Path

import pytest

from fairseq_moe.plugin import MoETransformerModel


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda f: f.name
)
def test_a_released_checkpoint_opens_and_translates_the_same(folder):
    hub = MoETransformerModel.from_pretrained(str(folder), source_lang="en", target_lang="de")
    for line in (folder / "expected.tsv").read_text(encoding="utf-8").splitlines():
        source, score, translation = line.split("\t")
        best = hub.generate(hub.encode(source))[0]
        assert hub.decode(best["tokens"]) == translation
        assert best["score"].item() / math.log(2) == pytest.approx(float(score), abs=1e-4)
