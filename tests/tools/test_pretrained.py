"""From each kind of Hugging Face folder to a fine-tuned MoE, and back."""

import json
import shlex
import shutil
import stat
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

from fairseq_moe import Translator
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import SettingError
from fairseq_moe.plugin import MoETransformerModel
from fairseq_moe.text.coding import Markers
from tests.support import hugging_face as folders
from tests.support.commands import USER_DIR, generate, refusal, run, tool, train
from tests.support.hugging_face import ENGLISH, GERMAN, KINDS, LINES
from tests.support.models import batch, build

pytestmark = pytest.mark.filterwarnings("ignore:.*sacremoses")
PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """A kind -> its folder, its model and tokenizer, and our file."""

    @cache
    def of(kind):
        folder = tmp_path_factory.mktemp(kind) / "theirs"
        model, tokenizer = folders.make(kind, folder, max_shard_size="30KB")
        tool(f"import {folder} --output {folder.parent}/ours.pt")
        return folder, model, tokenizer, folder.parent / "ours.pt"

    return of


def ours(path, kind, lines=LINES):
    return Translator(path).translate(lines, *KINDS[kind], beam=1, split=False)


def our_input(translator, pair, line):
    coders = translator.coders.of(*pair)
    markers = Markers.of(translator.languages.tags, *pair, coders)
    return markers.source(coders[0].encode([line])[0]), [markers.target_start, *markers.forced]


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_import_gives_the_logits_and_translations_of_transformers(imported, kind):
    _, model, tokenizer, path = imported(kind)
    expected = folders.greedy(kind, model, tokenizer)
    assert ours(path, kind) == expected and len(set(expected)) > 1

    translator = Translator(path)
    source, start = our_input(translator, KINDS[kind], LINES[-1])
    symbols, theirs = translator.coders.dictionaries.target, tokenizer.get_vocab()
    shared = [(n, theirs[symbol]) for n, symbol in enumerate(symbols) if symbol in theirs][4:]
    own, other = map(list, zip(*shared, strict=True))
    their_start = [model.config.pad_token_id] if "marian" in kind else start
    given = folders.inputs(kind, tokenizer, LINES[-1])[0]
    logits = model(**given, decoder_input_ids=torch.tensor([their_start + other[:9]])).logits[0]
    actual = translator.model(torch.tensor([source]), torch.tensor([start + own[:9]]))
    assert_close(actual[:, own], logits[:, other], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_export_gives_them_again_and_imports_again(imported, tmp_path, kind):
    _, model, tokenizer, path = imported(kind)
    example = tool(f"export {path} --output {tmp_path}/out").output
    back, info = hf.AutoModelForSeq2SeqLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert type(back) is type(model) and not any(info.values())
    expected = folders.greedy(kind, model, tokenizer)
    assert (
        folders.greedy(kind, back, hf.AutoTokenizer.from_pretrained(tmp_path / "out")) == expected
    )
    modes = {stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / "out").iterdir()}
    assert len(modes) == 1 and 'pipeline("translation"' in example
    tool(f"import {tmp_path}/out --output {tmp_path}/again.pt")
    assert ours(tmp_path / "again.pt", kind) == expected


@pytest.mark.parametrize("kind", ["nllb", "m2m", "mbart-25", "marian", "marian-multi"])
def test_the_printed_command_fine_tunes_an_upcycled_model(imported, tmp_path, kind):
    dense, (source, target) = imported(kind)[-1], KINDS[kind]
    tool(f"upcycle {dense} --moe-expert-count 4 --output moe.pt", cwd=tmp_path)
    expected = ours(dense, kind)
    assert ours(tmp_path / "moe.pt", kind) == expected
    for language, lines in ((source, ENGLISH), (target, GERMAN)):
        (tmp_path / f"text.{language}").write_text("\n".join(lines[:4]) + "\n", encoding="utf-8")
    flags = f"-s {source} -t {target} --trainpref text --validpref text --testpref text"
    printed = tool(f"prepare --model moe.pt {flags} --destdir bin", cwd=tmp_path).output
    flags = f"-s {source} -t {target} --beam 1 --max-len-b 99 --remove-bpe sentencepiece"
    assert generate(tmp_path / "bin", tmp_path / "moe.pt", flags).texts == expected[:4]
    flags = f"bin --user-dir {USER_DIR} --path moe.pt --max-tokens 999 --num-workers 0"
    assert kind != "nllb" or "nll_loss" in run("validate", flags, cwd=tmp_path).output
    hub = MoETransformerModel.from_pretrained(str(tmp_path), "moe.pt")
    assert hub.translate(LINES[:4], 1, source_lang=source, target_lang=target) == expected[:4]

    command = printed.split("fairseq-train ")[1].split("\n\n")[0].replace("\\\n", "")
    assert "--arch" not in command
    command = command.replace('"$(fairseq-moe path)"', shlex.quote(str(USER_DIR)))
    plainly = "--warmup-updates 1 --dropout 0 --attention-dropout 0 --max-epoch 3 --num-workers 0"
    result = run("train", f"{command} {plainly} --log-format json --log-interval 1", cwd=tmp_path)
    first, *_, last = result.series("nll_loss")
    bits = folders.bits_for_each_word(kind, *imported(kind)[1:3], ENGLISH[:4], GERMAN[:4])
    assert last < first == pytest.approx(bits, abs=2e-3)
    tuned = tmp_path / "bin/checkpoints/checkpoint_best.pt"
    if kind in ("nllb", "m2m"):
        example = tool(f"export {tuned} --output {tmp_path}/out").output
        plainly = f'runs.", num_beams=1, max_new_tokens={folders.LONGEST - 1}'
        found = run_example(example.replace('runs."', plainly)).removeprefix("__de__").strip()
        assert [found] == ours(tuned, kind, ["A dog runs."])
    else:
        assert "NLLB-MoE cannot express" in refusal(f"export {tuned} --output", tmp_path / "out")


def run_example(output):
    """The Python that `export` prints."""
    found = []
    exec(output[output.index("from transformers") :], {"print": found.append})
    return found[0][0]["translation_text"]


@pytest.mark.parametrize(
    "flags",
    [
        "-s en -t de",
        "-s en -t de --moe-freq 0",
        "--task translation_multi_simple_epoch --lang-pairs en-fr,en-de --encoder-langtok tgt --decoder-langtok",
        "--task translation_multi_simple_epoch --lang-pairs en-fr,en-de --encoder-langtok src --decoder-langtok",
    ],
)
def test_a_pipeline_translates_with_a_model_of_our_own(prepared, tmp_path, flags):
    train(
        prepared, tmp_path, f"{flags} {PRE_NORM} --max-update 120 --dropout 0 --disable-validation"
    )
    path = tmp_path / "checkpoint_last.pt"
    output = tool(f"export {path} --output {tmp_path}/out").output
    translator = Translator(path)
    pair = translator.languages.directions[0]
    expected = translator.translate("A dog runs.", *pair, beam=1)
    assert run_example(output.replace('runs."', 'runs.", num_beams=1')) == expected != ""

    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    tokenizer.src_lang, tag = "__en__", ">>fr<< " * ("langtok tgt" in flags)
    for line in [*(prepared.parent / "test.de").read_text().splitlines(), LINES[-1], "\ufeff a  "]:
        ids = tokenizer(line if not tag else tag + line.lstrip("\ufeff")).input_ids
        assert ids == our_input(translator, pair, line)[0]
    ids = tokenizer("Ein ☃ läuft .").input_ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == "Ein ☃ läuft ."
    tool(f"import {tmp_path}/out --output {tmp_path}/again.pt")
    assert Translator(tmp_path / "again.pt").translate("A dog runs.", *pair, beam=1) == expected


def changed(folder, name, **changes):
    content = json.loads((folder / name).read_text()) | changes
    (folder / name).write_text(json.dumps({k: v for k, v in content.items() if v is not None}))


@pytest.mark.parametrize(
    ("kind", "harm", "cause"),
    [
        ("nllb", lambda f: changed(f, "config.json", model_type="t5"), "holds a t5 model"),
        ("nllb", lambda f: (f / "sentencepiece.bpe.model").unlink(), "no SentencePiece tokeniser"),
        ("nllb", lambda f: next(f.glob("*00002-*")).unlink(), "is missing"),
        ("nllb", lambda f: changed(f, "config.json", encoder_layers=3), "does not match"),
        ("m2m", lambda f: changed(f, "tokenizer_config.json", tokenizer_class="Own"), "has a Own"),
        ("m2m", lambda f: (f / "vocab.json").unlink(), "vocab.json is missing"),
        ("nllb", lambda f: folders.learn(f / "sentencepiece.bpe.model", ["a b"], "bpe"), "own tok"),
        ("nllb", lambda f: changed(f, "tokenizer_config.json", added_tokens_decoder=[1]), "form"),
        ("marian", lambda f: (f / "target.spm").unlink(), "target.spm is not a file"),
        ("mbart-50", lambda f: (f / "added_tokens.json").write_text('{"dog": 9999}'), "'dog'"),
    ],
)
def test_a_folder_that_cannot_be_imported_gets_one_sentence(imported, tmp_path, kind, harm, cause):
    harm(folder := shutil.copytree(imported(kind)[0], tmp_path / "theirs"))
    assert cause in refusal(f"import {folder} --output", tmp_path / "ours.pt")


def test_an_omitted_key_has_the_default_of_transformers(imported, tmp_path):
    folder, *_, path = imported("nllb-moe")
    folder = shutil.copytree(folder, tmp_path / "theirs")
    omitted = "activation_function", "scale_embedding", "moe_token_dropout", "attention_dropout"
    changed(folder, "config.json", **dict.fromkeys(omitted))
    tool(f"import {folder} --output {tmp_path}/ours.pt")
    assert Checkpoint.read(tmp_path / "ours.pt").settings() == Checkpoint.read(path).settings()


def test_the_published_nllb_numbers_its_languages_after_its_pieces(imported, tmp_path):
    """Its older files only list them."""
    folder = shutil.copytree(imported("nllb")[0], tmp_path / "theirs")
    (folder / "added_tokens.json").unlink(missing_ok=True)
    changed(
        folder, "tokenizer_config.json", added_tokens_decoder=None, additional_special_tokens=None
    )
    tool(f"import {folder} --output {tmp_path}/ours.pt")
    card = Checkpoint.read(tmp_path / "ours.pt").card
    assert card.dictionaries.target.index("__ace_Arab__") == len(card.tokeniser.pieces) + 1


def test_an_imported_model_guesses_no_language(imported):
    translator = Translator(imported("nllb")[-1])
    for pair, cause in (
        ((None, "deu_Latn"), "give --source-lang"),
        (("eng_Latn", None), "give --target-lang"),
        (("eng_Latn", "deu"), "can be deu_Latn, .* others"),
    ):
        with pytest.raises(SettingError, match=cause):
            translator.translate("A dog.", *pair)


def test_the_bias_of_marian_is_part_of_the_loss(imported):
    hub = MoETransformerModel.from_pretrained(str(imported("marian")[-1].parent), "ours.pt")
    model, sample = hub.models[0], batch()
    loss = build().criterion(model, sample)[0]
    logits = model(**sample["net_input"])[0].transpose(1, 2)
    expected = F.cross_entropy(logits, sample["target"], ignore_index=1, reduction="sum")
    bias = model.decoder.output_projection.bias
    assert_close(*((each, *torch.autograd.grad(each, bias)) for each in (loss, expected)))
