"""fairseq-generate, fairseq-validate, fairseq-interactive and the hub interface."""

import pytest
import torch

from fairseq_moe.plugin import MoETransformerModel
from tests.support.commands import USER_DIR, generate, run


@pytest.fixture(scope="module")
def translations(data, trained):
    result = generate(data, trained, "--batch-size 64 --scoring sacrebleu")
    assert "BLEU = " in result.output.splitlines()[-1]
    assert len(set(result.translations)) > 10
    return result.translations


@pytest.fixture(scope="module")
def sources(data):
    return (data.parent / "test.en").read_text().splitlines()


@pytest.mark.parametrize(
    "flags",
    [
        "--batch-size 1 --seed 2",
        "--batch-size 7 --left-pad-source",
        "--model-overrides \"{'moe_search': 'fairseq'}\"",
        "--model-overrides \"{'moe_compile': True}\"",
        "--model-overrides \"{'moe_compile': True, 'moe_search': 'fairseq'}\"",
        "--model-overrides \"{'moe_dispatch': 'einsum'}\"",
        "--model-overrides \"{'moe_capacity_factor': 0.1}\"",
    ],
)
def test_translations_depend_on_the_sentence_alone(data, trained, translations, flags):
    assert generate(data, trained, flags).translations == translations


@pytest.mark.parametrize("flags", ["--bf16", "--model-overrides \"{'moe_precision': 'int8'}\""])
def test_low_precision_changes_scores_but_few_translations(data, trained, flags):
    exact, rounded = (generate(data, trained, f"--beam 1 {each}") for each in ("", flags))
    assert rounded.rows("H") != exact.rows("H")
    assert sum(map(str.__eq__, rounded.translations, exact.translations)) >= 30


def test_an_over_long_line_gets_the_message_or_the_skip_of_fairseq(data, trained):
    flags = f"{data} --user-dir {USER_DIR} --path {trained} --buffer-size 2 --max-len-b 5"
    text = "the dog\n" + "dog " * 1100 + "\n"
    refused = run("interactive", flags, check=False, stdin=text)
    assert "--skip-invalid-size-inputs-valid-test" in refused.output.splitlines()[-1]
    skipped = run("interactive", f"{flags} --skip-invalid-size-inputs-valid-test", stdin=text)
    assert len(skipped.translations) == 1


def test_an_ensemble_of_one_model_twice_translates_like_the_model(data, trained, translations):
    assert generate(data, f"{trained}:{trained}").translations == translations


def test_alignments_name_a_source_word_for_each_target_word(data, trained, translations, sources):
    result = generate(data, trained, "--print-alignment")
    assert result.translations == translations
    for (links,), source, target in zip(result.rows("A"), sources, translations, strict=True):
        pairs = [tuple(map(int, link.split("-"))) for link in links.split()]
        assert [j for _, j in pairs] == list(range(len(target.split())))
        assert all(0 <= i < len(source.split()) for i, _ in pairs)


def test_interactive(data, trained, translations, sources):
    flags = f"{data} --user-dir {USER_DIR} --path {trained} --max-len-b 30"
    result = run("interactive", flags, stdin="\n".join([*sources[:5], ""]) + "\n")
    assert result.translations[:5] == translations[:5]
    assert len(result.translations) == 6


def test_from_pretrained(data, trained, translations, sources):
    hub = MoETransformerModel.from_pretrained(str(trained.parent), trained.name, str(data))
    assert hub.translate(sources, max_len_b=30) == translations
    hub = MoETransformerModel.from_pretrained(
        str(trained.parent), trained.name, str(data), moe_compile=True
    )
    assert [hub.translate(line, max_len_b=30) for line in sources[:4]] == translations[:4]


def test_validate_repeats_the_loss_that_training_saw(data, trained):
    flags = f"{data} --user-dir {USER_DIR} --path {trained} --max-tokens 400 --log-format json"
    log = run("validate", flags).logs("valid")[-1]
    best = torch.load(trained, weights_only=True)["extra_state"]["val_loss"]
    assert float(log["valid_loss"]) == pytest.approx(best, abs=1e-3)
    assert float(log["valid_bleu"]) > 1
    assert log["valid_moe_unused"] == "0"
