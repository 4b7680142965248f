"""A checkpoint holds its dictionaries, tokeniser and languages, and other data is refused."""

import shutil

import pytest
import torch
from fairseq.checkpoint_utils import load_model_ensemble

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.fitting import keep_layers
from fairseq_moe.errors import InputError
from fairseq_moe.plugin import MoETransformerModel
from tests.support.commands import (
    STOCK,
    USER_DIR,
    error_of,
    generate,
    hydra_train,
    interactive,
    refusal,
    run,
    tool,
    train,
)
from tests.support.models import as_of_0_1_0, edited

REFUSED = "dict.en.txt is not the model's: its entry"


def assert_describes(path, folder, pairs=("en-de",)):
    card = Checkpoint.read(path).card
    words = tuple(line.split()[0] for line in (folder / "dict.de.txt").read_text().splitlines())
    assert card.dictionaries.target[4 : 4 + len(words)] == words
    assert card.tokeniser.model == (folder / "sentencepiece.bpe.model").read_bytes()
    assert card.tokeniser.normalises and card.languages.pairs == pairs
    return card


def test_training_writes_the_card(prepared, bilingual, multilingual):
    first = assert_describes(bilingual, prepared)
    second = assert_describes(multilingual, prepared, ("en-de", "en-fr"))
    assert second.dictionaries.source[-3:] == ("__de__", "__en__", "__fr__")
    assert (second.languages.tags.encoder_langtok, second.languages.targets) == (
        "tgt",
        ("de", "fr"),
    )
    assert first.lineage != second.lineage


def test_each_tool_passes_the_card_on(prepared, tmp_path):
    train(prepared, tmp_path, "-s en -t de --max-update 1 --disable-validation", STOCK)
    run_id = Checkpoint.read(tmp_path / "checkpoint_last.pt").card.lineage[0]
    for output, command in {
        "moe": "upcycle checkpoint_last.pt",
        "pruned": f"prune moe.pt --keep 4 --data {prepared}",
        "mean": "average pruned.pt pruned.pt",
    }.items():
        tool(f"{command} --output {output}.pt", cwd=tmp_path)
        assert assert_describes(tmp_path / f"{output}.pt", prepared).lineage[0] == run_id


def test_a_tool_completes_the_card_of_an_earlier_checkpoint(prepared, bilingual, tmp_path):
    def moved(state):
        as_of_0_1_0(state)
        state["cfg"]["task"]["data"] = "gone"

    old, lost = (edited(bilingual, tmp_path / f.__name__, f) for f in (as_of_0_1_0, moved))
    assert str(prepared) in tool(f"average {old} --output {tmp_path}/found.pt").output
    tool(f"average {lost} --data {prepared} --output {tmp_path}/given.pt")
    tool(f"average {lost} --output {tmp_path}/unknown.pt")
    assert_describes(tmp_path / "found.pt", prepared)
    assert_describes(tmp_path / "given.pt", prepared)
    assert Checkpoint.read(tmp_path / "unknown.pt").card.dictionaries is None


def test_each_command_refuses_another_corpus(other_prepared, bilingual, tmp_path):
    last = shutil.copy(bilingual, tmp_path)
    flags = f"{other_prepared} --user-dir {USER_DIR} --path {last} --max-tokens 400"
    recipe = f"checkpoint.finetune_from_model={last} ~model.moe_expert_count"
    recipe += " ~model.encoder_normalize_before ~model.decoder_normalize_before"
    for result in (
        generate(other_prepared, last, check=False),
        interactive(other_prepared, last, ["a dog"], check=False),
        run("validate", flags, check=False),
        train(other_prepared, tmp_path, "--max-update 151", check=False),
        train(other_prepared, tmp_path / "new", f"--finetune-from-model {last}", check=False),
        hydra_train(other_prepared, tmp_path / "new", "tiny", recipe, check=False),
    ):
        assert f"{other_prepared}/{REFUSED}" in error_of(result)
    assert [path.read_bytes() for path in tmp_path.rglob("*.pt")] == [bilingual.read_bytes()]
    for command in ("prune --keep 2", "report", "export", "average"):
        assert REFUSED in refusal(
            f"{command} {last} --data {other_prepared} --output", tmp_path / "o"
        )
    with pytest.raises(InputError, match=REFUSED):
        MoETransformerModel.from_pretrained(str(tmp_path), bilingual.name, str(other_prepared))


def test_each_shard_of_the_data_and_each_model_of_an_ensemble_is_checked(
    prepared, other_prepared, bilingual, tmp_path
):
    flags = "-s en -t de --max-update 1 --disable-validation"
    sharded = train(f"{prepared}:{other_prepared}", tmp_path, flags, check=False)
    assert f"the dictionary {other_prepared}" in error_of(sharded)
    train(other_prepared, tmp_path, flags)
    both = f"{bilingual}:{tmp_path}/checkpoint_last.pt"
    assert REFUSED in error_of(generate(prepared, both, check=False))


def test_an_earlier_checkpoint_is_held_to_its_size(data, bilingual, tmp_path):
    old = edited(bilingual, tmp_path / "old.pt", as_of_0_1_0)
    assert "dictionary has 136 entries" in error_of(generate(data, old, check=False))


@pytest.mark.parametrize("model", ["bilingual", "multilingual"])
def test_the_file_alone_translates_raw_text(prepared, model, request, tmp_path):
    def move_away(state):
        for settings in state["cfg"]["task"], state["cfg"]["model"]:
            paths = dict.fromkeys(("data", "lang_dict", "fixed_dictionary"), "/gone")
            flags = settings if isinstance(settings, dict) else vars(settings)
            flags |= {key: paths[key] for key in paths.keys() & flags.keys()}
        state["cfg"]["model"].encoder_embed_path = "/gone"

    original = request.getfixturevalue(model)
    path = edited(original, tmp_path / "model.pt", move_away)
    lines = (prepared.parent / "test.en").read_text().splitlines()
    expected = generate(prepared, original, "-t de --remove-bpe sentencepiece").translations
    assert len(set(expected)) > 5
    assert interactive(tmp_path, path, lines, "-t de").texts == expected
    hub = MoETransformerModel.from_pretrained(str(tmp_path))
    assert hub.translate(lines, target_lang="de", max_len_b=30) == expected


def test_a_later_format_is_refused(bilingual, tmp_path):
    def advance(state):
        state["task_state"]["fairseq_moe"]["format"] += 1

    with pytest.raises(InputError, match="later fairseq-moe"):
        Checkpoint.read(edited(bilingual, tmp_path / "new.pt", advance))


def test_average_takes_only_what_descends_from_one_run(prepared, bilingual, tmp_path):
    flags = "-s en -t de --max-update 1 --disable-validation"
    tuned, fresh = (tmp_path / f"{name}/checkpoint_last.pt" for name in ("tuned", "fresh"))
    train(prepared, tuned.parent, f"{flags} --seed 7 --finetune-from-model {bilingual}")
    train(prepared, fresh.parent, f"{flags} --seed 2 --moe-route-by sentence")
    tool(f"average {bilingual} {tuned} --output {tmp_path}/mean.pt")

    def rerouted(state):
        as_of_0_1_0(state)
        state["cfg"]["model"].moe_router = "sigmoid"

    def pruned(name, router_rows):
        def edit(state):
            for key in (key for key in state["model"] if key.endswith("router.weight")):
                state["model"][key] = torch.eye(4, 32)[router_rows]

        path = edited(bilingual, tmp_path / name, edit)
        tool(f"prune {path} --keep 2 --repair-steps 2 --data {prepared} --output {path}.pt")
        return f"{path}.pt"

    old = edited(bilingual, tmp_path / "old", as_of_0_1_0)
    for first, second in (
        (bilingual, fresh),
        (old, edited(fresh, tmp_path / "old-seed", as_of_0_1_0)),
        (old, edited(bilingual, tmp_path / "old-router", rerouted)),
        (pruned("a", [0, 1, 2, 3]), pruned("b", [3, 2, 1, 0])),
    ):
        assert "one run" in refusal(f"average {first} {second} --output", tmp_path / "output")


def test_average_compares_the_dictionaries_of_earlier_checkpoints(
    other_prepared, bilingual, tmp_path
):
    def of_another_corpus(state):
        as_of_0_1_0(state)
        state["cfg"]["task"]["data"] = str(other_prepared)

    first, second = (
        edited(bilingual, tmp_path / f.__name__, f) for f in (as_of_0_1_0, of_another_corpus)
    )
    result = tool(f"average {first} {second} --output {tmp_path}/mean.pt", check=False)
    assert "one run" in error_of(result)


def test_a_relative_data_path_starts_where_training_ran(
    prepared, other_prepared, bilingual, tmp_path
):
    def trained_in_a(state):
        as_of_0_1_0(state)
        state["cfg"]["task"]["data"], state["cfg"]["checkpoint"]["save_dir"] = "bin", "run"

    shutil.copytree(prepared, tmp_path / "a/bin")
    shutil.copytree(other_prepared, tmp_path / "bin")
    (tmp_path / "a/run").mkdir()
    old = edited(bilingual, tmp_path / "a/run/old.pt", trained_in_a)
    tool(f"average {old} --output found.pt", cwd=tmp_path)
    assert_describes(tmp_path / "found.pt", prepared)
    overwriting = tool(
        f"average {old} --force --output a/bin/dict.de.txt", cwd=tmp_path, check=False
    )
    assert "is an input" in error_of(overwriting)
    tool(f"average {shutil.copy(old, tmp_path)} --output moved.pt", cwd=tmp_path)
    assert Checkpoint.read(tmp_path / "moved.pt").card.dictionaries is None


def test_each_model_of_an_ensemble_has_the_language_and_the_tags(
    prepared, bilingual, multilingual, tmp_path
):
    def french(state):
        state["task_state"]["fairseq_moe"]["languages"].update(pairs=("en-fr",), targets=("fr",))

    def untagged(state):
        state["task_state"]["fairseq_moe"]["languages"]["tags"]["decoder_langtok"] = False

    for model, edit, message in (
        (bilingual, french, "can be fr"),
        (multilingual, untagged, "--decoder-langtok"),
    ):
        both = f"{model}:{edited(model, tmp_path / 'other.pt', edit)}"
        assert message in error_of(generate(prepared, both, "-t de", check=False))


def test_an_earlier_checkpoint_knows_its_pair_and_asks_for_its_data(prepared, bilingual, tmp_path):
    old = edited(bilingual, tmp_path / "old.pt", as_of_0_1_0)
    assert "no target language fr" in error_of(generate(prepared, old, "-t fr", check=False))
    assert "give the data folder" in error_of(interactive(tmp_path, old, [], check=False))
    assert "absent is not a data folder" in error_of(generate("absent", bilingual, check=False))


@pytest.mark.parametrize("flag", ["--lang-dict", "--fixed-dictionary"])
def test_a_file_that_orders_the_tags_is_not_forgotten(prepared, other_prepared, tmp_path, flag):
    words = (prepared / "dict.en.txt").read_text() + "__en__ 1\n__fr__ 1\n__de__ 1\n"
    (tmp_path / "file").write_text("en\nfr\nde\n" if flag == "--lang-dict" else words)
    task = f"--task translation_multi_simple_epoch --decoder-langtok {flag} {tmp_path}/file"
    train(prepared, tmp_path, f"{task} --lang-pairs en-de --max-update 1 --disable-validation")
    new, brief = tmp_path / "checkpoint_last.pt", "-t de --max-len-b 3"
    old = edited(new, tmp_path / "old.pt", as_of_0_1_0)
    tool(f"average {old} --data {prepared} --output {tmp_path}/upgraded.pt")
    expected = generate(prepared, new, f"{task} --lang-pairs en-de -s en {brief}").rows("H")
    for path in (new, old, tmp_path / "upgraded.pt"):
        assert generate(prepared, path, brief).rows("H") == expected
    assert REFUSED in error_of(generate(other_prepared, new, brief, check=False))
    report = tool(f"report {old} --data {prepared} --force --output {tmp_path}/file", check=False)
    assert "is an input" in error_of(report)
    train(
        prepared, tmp_path / "fr", f"--finetune-from-model {old} --lang-pairs en-fr --max-update 1"
    )
    tuned = Checkpoint.read(tmp_path / "fr/checkpoint_last.pt").card
    assert tuned.dictionaries.target[-3:] == ("__en__", "__fr__", "__de__")


def test_layers_that_an_earlier_release_pruned_keep_their_kind(bilingual, tmp_path):
    def pruned(state):
        as_of_0_1_0(state)
        keep_layers(state["model"], "encoder", [1])
        origins = {"moe_encoder_layer_origins": [1], "moe_decoder_layer_origins": [0, 1]}
        vars(state["cfg"]["model"]).update(origins, encoder_layers=1)

    old = edited(bilingual, tmp_path / "old.pt", pruned)
    (model,), _ = load_model_ensemble([str(old)])
    (expected,), _ = load_model_ensemble([str(bilingual)], {"encoder_layers_to_keep": "1"})
    assert list(model.moe_layers()) == ["encoder.layers.0", "decoder.layers.1"]
    assert model.config == expected.config
