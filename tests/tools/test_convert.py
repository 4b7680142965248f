"""import and export."""

import re
from argparse import Namespace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from torch.testing import assert_close
from transformers import NllbMoeConfig, NllbMoeForConditionalGeneration

from fairseq_moe.checkpoints.file import Checkpoint
from tests.support.commands import STOCK, refusal, tool, train
from tests.support.models import PAD, batch, build, logits_of

PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"


class ForkLayer(torch.nn.Module):
    """The fork's MoE layer in evaluation, from its keys, one token at a time."""

    def __init__(self, weights, top_k, eom):
        super().__init__()
        self.weights, self.top_k, self.eom = weights, top_k, eom

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def network(self, prefix, x):
        return self.linear(f"{prefix}fc2", self.linear(f"{prefix}fc1", x).relu())

    def token(self, x):
        shares, experts = self.linear("moe_layer.gate.wg", x).softmax(0).topk(self.top_k)
        shares = (1 - self.eom) * shares / (shares.sum() if self.top_k > 1 else 1)
        output = sum(
            s * self.network(f"moe_layer.experts.{e}.", x)
            for s, e in zip(shares, experts.tolist(), strict=True)
        )
        if "fc1.weight" not in self.weights:
            return output
        gate = self.linear("cmr_layer.gate.wg", x).sigmoid()
        return gate * output + (1 - gate) * self.network("", x)

    def forward(self, x):
        return torch.stack([self.token(token) for token in x.flatten(0, 1)]).view_as(x)


def write_fork(folder, flags="", ranks=2, top_k=2, eom=0.0, cmr=False, experts=12):
    """Files in the fork's layout. Returns the stock model that they describe, with ForkLayers."""
    built = build(flags, STOCK)
    shared = {
        k: v
        for k, v in built.model.state_dict().items()
        if not re.search(r"(proj|fc\d)_(weight|bias)", k)
    }
    shards = [{} for _ in range(ranks)]
    for name in ("encoder.layers.1", "decoder.layers.1"):
        dense = {
            f"fc{i}.{p}": shared.pop(f"{name}.fc{i}.{p}")
            for i in (1, 2)
            for p in ("weight", "bias")
        }
        own = {"moe_layer.gate.wg.weight": torch.randn(experts, 32)}
        if cmr:
            own |= dense | {
                "cmr_layer.gate.wg.weight": torch.randn(1, 32),
                "cmr_layer.gate.wg.bias": torch.randn(1),
            }
            own["cmr_layer.moe_layer.gate.wg.weight"] = own["moe_layer.gate.wg.weight"]
        shared |= {f"{name}.{key}": value for key, value in own.items()}
        own |= {
            f"moe_layer.experts.{e}.{k}": 0.2 * torch.randn_like(v)
            for e in range(experts)
            for k, v in dense.items()
        }
        each = max(1, experts // ranks)
        for rank, shard in enumerate(shards):
            for j, key, alias in product(range(each), dense, ["", "cmr_layer."][: 1 + cmr]):
                shard[f"{name}.{alias}moe_layer.experts.{j}.{key}"] = own[
                    f"moe_layer.experts.{(rank * each + j) % experts}.{key}"
                ]
        layer = built.model.get_submodule(name)
        layer.fc1, layer.activation_fn, layer.fc2 = (
            ForkLayer(own, top_k, eom),
            torch.nn.Identity(),
            torch.nn.Identity(),
        )
    cfg = {"model": Namespace(**vars(built.args), moe_top1_expert=top_k == 1, moe_eom=eom)}
    for name, weights in {
        "shared": shared,
        **{f"rank-{r}": shard for r, shard in enumerate(shards)},
    }.items():
        Checkpoint(weights, cfg).write(folder / f"model-{name}.pt")
    return built


@pytest.mark.parametrize(
    "how",
    [
        {"flags": PRE_NORM, "eom": 0.2, "ranks": 12},
        {"top_k": 1, "ranks": 3},
        {"cmr": True, "ranks": 8, "experts": 4},
    ],
    ids=str,
)
def test_import_from_the_fork(tmp_path, how):
    fork, sample = write_fork(tmp_path, **how), batch()
    tool(f"import {tmp_path}/model-shared.pt --output {tmp_path}/ours.pt")
    expected = fork.model.eval()(**sample["net_input"])[0][sample["target"] != PAD]
    assert_close(logits_of(tmp_path / "ours.pt", sample, fork.task), expected, atol=1e-4, rtol=0)


def test_a_missing_or_truncated_shard_of_the_fork(tmp_path):
    write_fork(tmp_path)
    flags, shard = f"import {tmp_path}/model-shared.pt --output", tmp_path / "model-rank-1.pt"
    shard.write_bytes(shard.read_bytes()[:999])
    assert "model-rank-1.pt is truncated" in refusal(flags, tmp_path / "ours.pt")
    shard.unlink()
    assert "model-rank-1.pt is missing" in refusal(flags, tmp_path / "ours.pt")
    assert "NAME-shared.pt" in refusal(flags.replace("shared", "rank-0"), tmp_path / "ours.pt")


@torch.no_grad()
def hugging_face_logits(model, sample):
    source, target = sample["net_input"]["src_tokens"], sample["net_input"]["prev_output_tokens"]
    return model.eval()(source, source != PAD, target).logits[target != PAD]


@pytest.mark.parametrize(
    "saving",
    [{}, {"max_shard_size": "60KB"}, {"max_shard_size": "60KB", "safe_serialization": False}],
)
def test_import_from_hugging_face_with_a_dictionary_of_fairseq(data, tmp_path, saving):
    sizes = {"layers": 3, "ffn_dim": 24, "attention_heads": 2}
    sizes = {
        f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()
    }
    config = NllbMoeConfig(
        len(Dictionary.load(str(data / "dict.en.txt"))),
        d_model=16,
        num_experts=11,
        encoder_sparse_step=1,
        decoder_sparse_step=2,
        init_std=0.3,
        **sizes,
    )
    model, sample = NllbMoeForConditionalGeneration(config), batch()
    model.save_pretrained(tmp_path / "theirs", **saving)
    command = f"import {tmp_path}/theirs --data {data} --output"
    tool(f"{command} {tmp_path}/ours.pt")
    actual = logits_of(tmp_path / "ours.pt", sample)
    assert_close(actual, hugging_face_logits(model, sample), atol=1e-4, rtol=0)
    next((tmp_path / "theirs").glob("*model*[ns]" if not saving else "*00002-*")).unlink()
    assert "is missing" in refusal(command, tmp_path / "again.pt")


def test_export_gives_our_logits_in_transformers_and_imports_again(data, tmp_path):
    flags = f"{PRE_NORM} --moe-eom 0.2 --moe-fom 0.1 --encoder-moe-freq 1 --activation-fn gelu_accurate --max-update 9"
    train(data, tmp_path, flags)
    checkpoint, sample = tmp_path / "checkpoint_last.pt", batch()
    tool(f"export {checkpoint} --data {data} --output {tmp_path}/theirs")
    model, info = NllbMoeForConditionalGeneration.from_pretrained(
        tmp_path / "theirs", output_loading_info=True
    )
    assert not any(info.values())
    expected = logits_of(checkpoint, sample)
    assert_close(hugging_face_logits(model, sample), expected, atol=1e-4, rtol=0)
    tool(f"import {tmp_path}/theirs --data {data} --output {tmp_path}/back.pt")
    task = checkpoint_utils.load_model_ensemble_and_task([str(checkpoint)])[2]
    assert_close(logits_of(tmp_path / "back.pt", sample, task), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        "--activation-fn geglu",
        "--moe-expert-groups 2",
        "--encoder-moe-layers 0",
        "--encoder-learned-pos",
    ],
)
def test_export_refuses_by_name_what_the_format_lacks(data, tmp_path, flags):
    train(data, tmp_path, f"{PRE_NORM} {flags} --max-update 1 --disable-validation")
    command = f"export {tmp_path}/checkpoint_last.pt --output"
    assert flags.split()[0] in refusal(command, tmp_path / "theirs")


def test_export_refuses_post_norm_layers(trained, tmp_path):
    assert "--encoder-normalize-before" in refusal(
        f"export {trained} --output", tmp_path / "theirs"
    )
