"""The named sizes of `moe_transformer`."""

from argparse import Namespace
from functools import partial

from fairseq.models import register_model_architecture
from fairseq.models.transformer import transformer_legacy as stock

from fairseq_moe.plugin import model, settings


def _tiny(args: Namespace) -> None:
    """Transformer-Tiny of Wu et al. (2021)."""
    sizes = {
        "encoder_embed_dim": 128,
        "encoder_ffn_embed_dim": 256,
        "encoder_layers": 4,
        "encoder_attention_heads": 4,
        "decoder_layers": 4,
        "decoder_attention_heads": 4,
    }
    for name, size in sizes.items():
        vars(args).setdefault(name, size)
    stock.base_architecture(args)


for suffix, fill_sizes in {
    "": stock.base_architecture,
    "_tiny": _tiny,
    "_iwslt_de_en": stock.transformer_iwslt_de_en,
    "_big": stock.transformer_vaswani_wmt_en_de_big,
}.items():
    register_model_architecture(model.NAME, model.NAME + suffix)(
        partial(settings.complete, fill_sizes=fill_sizes)
    )
