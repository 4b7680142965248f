"""`--arch moe_transformer`, and its named sizes."""

from argparse import Namespace
from functools import partial
from typing import Any

import torch
from fairseq.models import (
    FairseqEncoderDecoderModel,
    register_model,
    register_model_architecture,
)
from fairseq.models.transformer import transformer_legacy as stock
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.masked_lm import MaskedLMTask
from fairseq.tasks.multilingual_language_modeling import MultilingualLanguageModelingTask
from torch import Tensor

from fairseq_moe.errors import SettingError
from fairseq_moe.flags.declared import Flags
from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.plugin.cards import flags_of, wordless_ids
from fairseq_moe.plugin.config.families import LANGUAGE_MODEL, TRANSLATION
from fairseq_moe.plugin.model import MoEModel
from fairseq_moe.plugin.stacks import EncoderAdapter
from fairseq_moe.plugin.target_languages import TargetLanguages
from fairseq_moe.text.languages import refuse_bos


# Registered without a dataclass: with one, fairseq ignores flags such as --encoder-layers.
@register_model(TRANSLATION.name)
class MoETransformerModel(MoEModel, FairseqEncoderDecoderModel):
    """fairseq's transformer, with experts in place of some feed-forward networks."""

    family = TRANSLATION
    encoder: EncoderAdapter
    supports_align_args = True

    def __init__(self, flags: Flags, task: Any) -> None:
        if isinstance(task, LanguageModelingTask | MultilingualLanguageModelingTask | MaskedLMTask):
            raise SettingError(
                f"this --task has no source and target for {TRANSLATION.name}; use "
                f"--arch {LANGUAGE_MODEL.name} with --task language_modeling."
            )
        if flags["share_all_embeddings"] and task.source_dictionary != task.target_dictionary:
            raise SettingError(
                "--share-all-embeddings needs one dictionary for both sides; drop it."
            )
        refuse_bos(flags_of(task))
        languages = TargetLanguages.of(task) if flags["moe_route_by"] == "language" else None
        super().__init__(flags, task, languages and languages.tags)
        self.encoder.languages, self.wordless_ids = languages, wordless_ids(task)

    def forward(  # type: ignore[override]
        self,
        src_tokens: Tensor,
        src_lengths: Any,
        prev_output_tokens: Tensor,
        return_all_hiddens: bool = True,
        **options: Any,
    ) -> tuple[Any, dict[str, Any]]:
        return self.run(
            src_tokens, prev_output_tokens, return_all_hiddens=return_all_hiddens, **options
        )

    def target_languages(self, source: Tensor, target: Tensor | None = None) -> Tensor | None:
        languages = self.encoder.languages
        return languages.find(source, target) if languages else None

    def blank_rows(self, source: Tensor) -> list[int]:
        wordless = torch.isin(source, on_device(self.wordless_ids, source.device))
        return wordless.all(1).nonzero().flatten().tolist()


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


for suffix, sizes in {
    "": stock.base_architecture,
    "_tiny": _tiny,
    "_iwslt_de_en": stock.transformer_iwslt_de_en,
    "_big": stock.transformer_vaswani_wmt_en_de_big,
}.items():
    register_model_architecture(TRANSLATION.name, TRANSLATION.name + suffix)(
        partial(TRANSLATION.fill_defaults, sizes=sizes)
    )
