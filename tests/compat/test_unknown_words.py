"""--replace-unk. A large bonus for <unk> makes it the only word that the model writes."""

import shutil

import pytest

from tests.support.commands import STOCK, generate, interactive, train

ONLY_UNK = "--unkpen -99 --beam 2 --max-len-b 3"
LINES = ["Ada", "Bob", "dog"]


@pytest.mark.parametrize("flags", ["", "--print-alignment", "--remove-bpe", "--nbest 2"])
def test_interactive_copies_or_translates_the_source_word(data, trained, tmp_path, flags):
    (tmp_path / "table").write_text("Bob Robert\n\ndog Hund\n")
    flags += f" {ONLY_UNK} --buffer-size 3 --batch-size 3 --replace-unk"
    for table, words in (("", LINES), (tmp_path / "table", ["Ada", "Robert", "Hund"])):
        result = interactive(data, trained, LINES, f"{flags} {table}")
        best = result.translations[:: 1 + ("nbest" in flags)]
        assert best == [" ".join([word] * 3) for word in words]


def test_the_word_is_the_aligned_one_under_any_architecture(data, tmp_path):
    train(data, tmp_path, "--max-update 1", STOCK)
    lines = ["Ada sees Bob and Cy", "Di helps Ed"]
    flags = f"{ONLY_UNK} --replace-unk --print-alignment --buffer-size 2 --batch-size 2"
    result = interactive(data, tmp_path / "checkpoint_last.pt", lines, flags)
    for line, (links,), text in zip(lines, result.rows("A"), result.translations, strict=True):
        assert text.split() == [line.split()[int(link.split("-")[0])] for link in links.split()]


def test_a_language_tag_is_never_copied(prepared, multilingual):
    result = interactive(prepared, multilingual, ["dog"], f"-t de {ONLY_UNK} --replace-unk")
    assert result.texts == ["dog dog"]


def test_generate_reads_raw_text(data, trained, tmp_path):
    for language in ("en", "de"):
        shutil.copy(data / f"dict.{language}.txt", tmp_path)
        (tmp_path / f"test.en-de.{language}").write_text("\n".join(LINES) + "\n")
    result = generate(tmp_path, trained, f"{ONLY_UNK} --dataset-impl raw --replace-unk")
    assert result.translations == [" ".join([word] * 3) for word in LINES]
