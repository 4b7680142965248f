import pytest
from sacrebleu import BLEU, CHRF
from sacrebleu.significance import PairedTest

from fairseq_moe.plugin import MoETransformerModel
from tests.support.commands import error_of, generate, tool


def references(prepared, language):
    return (prepared.parent / f"test.{language}").read_text().splitlines()


def evaluate(prepared, flags, **options):
    return tool(f"evaluate {flags} --testpref {prepared.parent}/test", **options)


def test_each_direction_has_the_scores_of_generate_and_sacrebleu(prepared, multilingual):
    result = evaluate(prepared, f"{multilingual} --json").json
    (model,), table = result["models"], evaluate(prepared, multilingual).output
    rows = {row[0]: row[1:] for row in map(str.split, table.splitlines()) if row}
    for target in ("de", "fr"):
        texts = generate(prepared, multilingual, f"-t {target} --max-len-b 200").texts
        metrics = {"BLEU": BLEU(), "chrF++": CHRF(word_order=2)}
        scores = {
            name: metric.corpus_score(texts, [references(prepared, target)]).score
            for name, metric in metrics.items()
        }
        assert model["directions"][f"en-{target}"] == scores and scores["chrF++"] > 5
        assert rows[f"en-{target}"] == [f"{score:.2f}" for score in scores.values()]
        assert all(str(metric.get_signature()) in table for metric in metrics.values())
    mean = sum(row["BLEU"] for row in model["directions"].values()) / 2
    assert model["mean"]["BLEU"] == pytest.approx(mean) and rows["mean"][0] == f"{mean:.2f}"
    hub = MoETransformerModel.from_pretrained(str(multilingual.parent), multilingual.name)
    total = sum(weight.numel() for weight in hub.models[0].parameters())
    idle_experts = 2 * 2 * (2 * 32 * 48 + 32 + 48)
    assert f"{total:,} parameters, {total - idle_experts:,} active" in table


def test_each_model_is_compared_with_the_first(prepared, bilingual, multilingual):
    models = bilingual, multilingual, bilingual
    flags = " ".join(map(str, models))
    result = evaluate(prepared, f"{flags} --json").json["models"]
    first, second, same = (model["directions"]["en-de"] for model in result)
    systems = [(str(p), generate(prepared, p, "-t de --max-len-b 200").texts) for p in models[:2]]
    paired = PairedTest(systems, {"BLEU": BLEU()}, [references(prepared, "de")], "bs")()[1]
    assert second["BLEU p"] == paired["BLEU"][1].p_value
    assert "BLEU p" not in first and same["BLEU p"] == same["chrF++ p"] == 1
    assert f"{second['chrF++ p']:.3f}" in evaluate(prepared, flags).output


def test_a_direction_that_a_model_lacks_is_refused(prepared, bilingual, multilingual):
    message = error_of(evaluate(prepared, f"{multilingual} {bilingual}", check=False))
    assert f"{bilingual} does not translate en-fr" in message
