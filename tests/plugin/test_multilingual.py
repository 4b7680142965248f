"""`translation_multi_simple_epoch`, and routing by language."""

import pytest
import torch
from fairseq import checkpoint_utils

from fairseq_moe.plugin import MoETransformerModel
from tests.support.commands import PAIRS, generate, hydra_train, tool, train

TASK = f"--task translation_multi_simple_epoch --lang-pairs {PAIRS}"


@pytest.mark.parametrize(
    "tags",
    [
        "--encoder-langtok src --decoder-langtok",
        "--encoder-langtok tgt",
        "--decoder-langtok --lang-tok-replacing-bos-eos",
    ],
)
def test_routing_by_language_through_the_commands(multilingual_data, tmp_path, tags):
    flags = f"{TASK} {tags} --moe-route-by language --sampling-method temperature --max-update 25"
    assert train(multilingual_data, tmp_path, flags).logs("valid")
    checkpoint, flags = tmp_path / "checkpoint_last.pt", f"{TASK} {tags} -s en -t fr --max-len-b 8"
    fast = generate(multilingual_data, checkpoint, flags)
    stock = generate(
        multilingual_data, checkpoint, f"{flags} --model-overrides \"{{'moe_search': 'fairseq'}}\""
    )
    assert fast.translations == stock.translations
    assert len(fast.translations) == 40

    decisions = []
    for language in ("de", "fr"):
        overrides = {"source_lang": "en", "target_lang": language}
        (model,), _, task = checkpoint_utils.load_model_ensemble_and_task(
            [str(checkpoint)], overrides
        )
        task.load_dataset("valid")
        dataset = task.dataset("valid")
        inputs = dataset.collater([dataset[index] for index in range(6)])["net_input"]
        routings = model.eval()(**inputs)[1]["routings"]
        assert all(len(routing.logits.unique(dim=0)) == 1 for routing in routings.values())
        # When it translates, the encoder sees no target.
        alone = model.encoder(inputs["src_tokens"])["routings"]["encoder.layers.1"]
        assert torch.equal(alone.logits, routings["encoder.layers.1"].logits)
        decisions.append(torch.stack([routing.logits[0] for routing in routings.values()]))
    assert (decisions[0] != decisions[1]).all()


def test_the_recipe_trains_and_the_hub_translates_into_each_language(multilingual_data, tmp_path):
    overrides = """+model.encoder_layers=2 +model.decoder_layers=2 +model.encoder_embed_dim=32
        optimization.max_update=120 lr_scheduler.warmup_updates=5 dataset.max_tokens=300"""
    hydra_train(multilingual_data, tmp_path, "multilingual", overrides)
    tool(
        f"report {tmp_path}/checkpoint_last.pt --data {multilingual_data} --output {tmp_path}/page"
    )
    for language, marks in (("de", str.islower), ("fr", str.isupper)):
        hub = MoETransformerModel.from_pretrained(
            str(tmp_path),
            "checkpoint_last.pt",
            str(multilingual_data),
            source_lang="en",
            target_lang=language,
        )
        assert marks(hub.translate("the dog sees a cat", max_len_b=8))
