import random

import pytest

from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.text.pieces import Tokeniser, join_pieces, normalise

TEXT = ["the dog sees a cat", "der Hund sieht eine Katze"]


@pytest.mark.parametrize("seed", range(5))
def test_any_text_comes_back_from_its_pieces(seed):
    rng, tokeniser = random.Random(seed), Tokeniser.learn(iter(TEXT), 40)
    parts = [*"the dog \t\xa0🙂中文é\u0301\u200d½", "<0x41>", "<unk>", "</s>", "Katze"]
    lines = ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(200)]
    for line, pieces in zip(lines, tokeniser.encode(lines, out_type=str), strict=True):
        assert (
            join_pieces(" ".join(pieces)) == tokeniser.processor.decode(pieces) == normalise(line)
        )


def test_bytes_from_a_model_never_break_the_line():
    assert join_pieces("▁a <0x0A> b <0xF0> ▁c") == "a b\ufffd c"


def test_only_pieces_count_as_pieces():
    tokeniser = Tokeniser.learn(iter(TEXT), 40)
    pieces = " ".join(tokeniser.encode(TEXT, out_type=str)[0])
    assert tokeniser.is_in_pieces(pieces) and tokeniser.is_in_pieces(f"__de__ {pieces}")
    assert not any(map(tokeniser.is_in_pieces, [*TEXT, "", "sales ▁▃▅ rose"]))


def test_bad_sizes_and_files_are_refused(tmp_path):
    with pytest.raises(SettingError, match=r"it needs 2\d or more"):
        Tokeniser.learn(iter(TEXT), 5)
    for content in (b"", b"words"):
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(InputError, match="not a SentencePiece model"):
            Tokeniser.read(tmp_path / "model")
