"""Checkpoints like fairseq's own pretrained ones."""

import re
import shutil

import pytest
import torch
from fairseq import meters

from fairseq_moe import Translator
from fairseq_moe.checkpoints.file import Checkpoint
from tests.support.commands import MOE, SMALL, STOCK, error_of, generate, tool, train

QUICK = "--max-update 30 --disable-validation --dropout 0"
MBART = "--task translation_from_pretrained_bart --langs de,en,fr -s en -t de"


def as_of_0_8(path):
    state = torch.load(path, weights_only=True)
    args = state["args"] = state.pop("cfg")["model"]
    args.data = [args.data]
    del args.no_scale_embedding, args.layernorm_embedding, state["task_state"]
    weights = {
        k: v for k, v in state["model"].items() if not re.search(r"\d\.\w+_(weight|bias)", k)
    }
    for key in [key for key in weights if ".q_proj." in key]:
        owner, part = key.split(".q_proj.")
        parts = [weights.pop(f"{owner}.{name}_proj.{part}") for name in "qkv"]
        weights[f"{owner}.in_proj_{part}"] = torch.cat(parts)
    for place, name in enumerate(("self_attn_layer_norm", "final_layer_norm")):
        old = rf"^(encoder.layers.\d+).{name}", rf"\1.layer_norms.{place}"
        weights = {re.sub(*old, key): value for key, value in weights.items()}
    weights["decoder.embed_out"] = weights.pop("decoder.output_projection.weight")
    del state["extra_state"]["metrics"]
    state["extra_state"]["train_meters"] = {
        "wps": meters.TimeMeter(),
        "loss": meters.AverageMeter(),
    }
    torch.save(state | {"model": weights}, path)


def test_old_names_and_meters_upcycle_and_fine_tune(data, tmp_path, monkeypatch):
    train(data, tmp_path, QUICK, STOCK.replace("--share-all-embeddings", ""))
    old = shutil.copy(tmp_path / "checkpoint_last.pt", tmp_path / "old.pt")
    for kind in (meters.TimeMeter, meters.AverageMeter):
        monkeypatch.setattr(kind, "__module__", "fairseq.meters")
    as_of_0_8(old)
    tool(f"upcycle {old} --output {tmp_path}/moe.pt")
    assert generate(data, tmp_path / "moe.pt").translations == generate(data, old).translations
    flags = f"--finetune-from-model {old} --moe-freq 0 --max-update 1 --lr 0"
    train(data, tmp_path / "twin", flags, MOE.replace("--share-all-embeddings", ""))
    key = "decoder.layers.1.encoder_attn.v_proj.weight"
    pair = (
        Checkpoint.read(each / "checkpoint_last.pt").weights[key]
        for each in (tmp_path, tmp_path / "twin")
    )
    assert torch.equal(*pair)


@pytest.fixture(scope="module")
def mbart(prepared, tmp_path_factory):
    """Without a card, and without the flags that its architecture fills in."""
    folder = tmp_path_factory.mktemp("mbart")
    sizes = f"{SMALL} --decoder-embed-dim 32 --encoder-normalize-before --decoder-normalize-before"
    flags = f"{MBART} {QUICK} --max-update 150 --save-interval 9"
    train(
        prepared,
        folder,
        flags,
        f"--arch mbart_large {sizes} --criterion label_smoothed_cross_entropy",
    )
    state = torch.load(folder / "checkpoint_last.pt", weights_only=True)
    args = state["args"] = state.pop("cfg")["model"]
    del args.layernorm_embedding, args.activation_fn, state["task_state"]
    torch.save(state, folder / "mbart.pt")
    tool(f"upcycle mbart.pt --data {prepared} --output moe.pt", cwd=folder)
    return folder


def test_mbart_upcycles_and_translates_in_every_way(prepared, mbart):
    flags = "--beam 1 --remove-bpe sentencepiece"
    expected = generate(prepared, mbart / "mbart.pt", f"{MBART} {flags}").texts
    assert generate(prepared, mbart / "moe.pt", f"{MBART} {flags}").texts == expected
    lines = (prepared.parent / "test.en").read_text().splitlines()
    raw = Translator(mbart / "moe.pt").translate(lines, beam=1, split=False)
    assert generate(prepared, mbart / "moe.pt", "--beam 1 --max-len-b 200").texts == raw
    # The task's own search is cut sooner, and goes on past the end of the sentence to the tag.
    assert all(a.startswith(b) or b.startswith(a) for a, b in zip(expected, raw, strict=True))
    assert len(set(raw)) > 1


def test_mbart_fine_tunes_under_its_own_task(prepared, mbart, tmp_path):
    flags = f"--finetune-from-model {mbart}/moe.pt --task translation_from_pretrained_bart {QUICK}"
    flags += " --criterion moe_label_smoothed_cross_entropy"
    assert "--prepend-bos" in error_of(
        train(prepared, tmp_path, f"{flags} --prepend-bos", "", check=False)
    )
    train(prepared, tmp_path, flags, "")
    path = tmp_path / "checkpoint_last.pt"
    assert len(generate(prepared, path).texts) == 21 and Translator(path).translate("A dog runs.")


def test_mbart_goes_on_from_raw_text(prepared, mbart, tmp_path):
    text = prepared.parent / "valid"
    flags = f"--model {mbart}/moe.pt -s en -t fr --trainpref {text} --validpref {text}"
    tool(f"prepare {flags} --destdir {tmp_path}/bin")
    flags = f"--finetune-from-model {mbart}/moe.pt --lang-pairs en-fr --max-update 9"
    result = train(
        tmp_path / "bin", tmp_path, f"{flags} --criterion moe_label_smoothed_cross_entropy", ""
    )
    assert result.series()[-1] < result.series()[0]
    languages = Checkpoint.read(tmp_path / "checkpoint_last.pt").card.languages
    assert languages.pairs == ("en-fr",) and languages.tags.lang_tok_after_eos
