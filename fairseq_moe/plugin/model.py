"""`--arch moe_transformer`."""

import logging
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from fairseq.models import register_model
from fairseq.models.transformer import TransformerConfig, TransformerModel, TransformerModelBase
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.masked_lm import MaskedLMTask
from fairseq.tasks.multilingual_language_modeling import MultilingualLanguageModelingTask
from torch import Tensor, nn

from fairseq_moe.errors import SettingError
from fairseq_moe.moe import MoELayer
from fairseq_moe.moe.sharding import expert_groups
from fairseq_moe.plugin.cards import (
    loaded_card,
    require_fit,
    task_flags,
    tokeniser_for,
    wordless_ids,
)
from fairseq_moe.plugin.flags import ExpertPlan, add_flags
from fairseq_moe.plugin.fork_flags import add_fork_flags
from fairseq_moe.plugin.freezing import freeze
from fairseq_moe.plugin.settings import as_namespace, store, take_layers_to_keep
from fairseq_moe.plugin.state import adapt_state
from fairseq_moe.plugin.transformer.decoder import Decoder
from fairseq_moe.plugin.transformer.encoder import Encoder
from fairseq_moe.plugin.transformer.languages import TargetLanguages

NAME = "moe_transformer"

logger = logging.getLogger(__name__)


# Registered without a dataclass: with one, fairseq ignores flags such as --encoder-layers.
@register_model(NAME)
class MoETransformerModel(TransformerModelBase):
    """fairseq's transformer, with experts for the feed-forward network of every Nth layer."""

    def __init__(self, cfg: Any, encoder: Encoder, decoder: Decoder) -> None:
        super().__init__(cfg, encoder, decoder)
        self.plan: ExpertPlan = cfg.plan
        self.moe_layer_names = [
            stack.layer_name(index)
            for stack in (encoder, decoder)
            for index, moe in enumerate(self.plan.layers[stack.side])
            if moe
        ]
        ranks = self.plan.moe.expert_parallel_size
        self.expert_groups = expert_groups(ranks) if ranks > 1 else None

    @classmethod
    def add_args(cls, parser: Any) -> None:
        TransformerModel.add_args(parser)
        add_flags(parser)
        add_fork_flags(parser)

    @classmethod
    def build_model(cls, settings: Any, task: Any) -> "MoETransformerModel":
        _require_translation(task)
        if card := loaded_card(task):
            require_fit(card, task)
        # For the commands that read raw text, which ask the task for a tokeniser.
        task.moe_tokeniser = tokeniser_for(card, task_flags(task))
        layers_to_keep = take_layers_to_keep(settings)
        args = as_namespace(settings)
        # from_namespace would write keys such as encoder_moe_freq into the encoder's config.
        stock_args = {key: value for key, value in vars(args).items() if "moe" not in key}
        cfg = TransformerConfig.from_namespace(Namespace(**stock_args))
        cfg.layers_to_keep = layers_to_keep
        cfg.no_sinusoids = getattr(args, "moe_no_sinusoids", False)
        if cfg.no_sinusoids:
            logger.warning(
                "this model learnt without positions, under fairseq-moe 0.1.0 on fairseq's main; "
                "it translates as it did, and a newly trained one will translate far better"
            )
        cfg.wordless_ids = wordless_ids(task)
        cfg.plan = ExpertPlan.from_args(args)
        # These belong to this run, and its checkpoint must open on any hardware.
        store(settings, {"moe_expert_parallel_size": 1, "moe_kernel": "auto"})
        cfg.languages = TargetLanguages.of(task) if cfg.plan.moe.route_by == "language" else None
        logging.getLogger("fairseq_cli.train").addFilter(_is_not_a_count_of_no_shards)
        return super().build_model(cfg, task)

    @classmethod
    def build_encoder(cls, cfg: Any, dictionary: Any, embed_tokens: nn.Embedding) -> Encoder:
        return Encoder(cfg, cfg.plan, dictionary, embed_tokens)

    @classmethod
    def build_decoder(cls, cfg: Any, dictionary: Any, embed_tokens: nn.Embedding) -> Decoder:
        return Decoder(cfg, cfg.plan, dictionary, embed_tokens)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None,
        prev_output_tokens: Tensor,
        return_all_hiddens: bool = True,
        score: Callable[[Tensor, Tensor], Any] | None = None,
        **decoder_options: Any,
    ) -> tuple[Any, dict[str, Any]]:
        """Logits (B, L, V), and fairseq's extras plus `routings`: a `Routing` by layer name.

        `score(features, output_weight)` takes the place of the logits. A loss computed that way
        is part of this call, where DistributedDataParallel can see the weight being used.
        """
        encoder_out = self.encoder(src_tokens, target_tokens=prev_output_tokens)
        if score is None:
            decoder_options["return_all_hiddens"] = return_all_hiddens
            return self.decoder(prev_output_tokens, encoder_out, **decoder_options)
        features, extra = self.decoder(
            prev_output_tokens, encoder_out, features_only=True, need_attn=False
        )
        return score(features, self.decoder.output_projection.weight), extra

    def moe_layers(self) -> list[MoELayer]:
        """In the order of `moe_layer_names`."""
        return [self.get_submodule(name).moe_layer for name in self.moe_layer_names]

    def parameter_counts(self) -> tuple[int, int]:
        """All of them, on all ranks, and those that one token uses."""
        moe = self.plan.moe
        local = sum(w.numel() for layer in self.moe_layers() for w in layer.experts.parameters())
        others = sum(weight.numel() for weight in self.parameters()) - local
        experts = local * moe.expert_parallel_size
        return others + experts, others + experts // moe.expert_count * moe.top_k

    def prepare_for_inference_(self, cfg: Any) -> None:
        """fairseq forbids training after this call, so the weights are fixed."""
        super().prepare_for_inference_(cfg)
        freeze(self, cfg)

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        adapt_state(self, state_dict)


def _is_not_a_count_of_no_shards(record: logging.LogRecord) -> bool:
    """fairseq calls only sharded weights experts."""
    return not str(record.msg).startswith("num. expert model params: 0 ")


def _require_translation(task: Any) -> None:
    if isinstance(task, LanguageModelingTask | MultilingualLanguageModelingTask | MaskedLMTask):
        raise SettingError(f"this --task has no source and target for {NAME}; use translation.")


def is_ours(model: Any) -> bool:
    """Unlike `isinstance`, it sees through fairseq's distributed wrappers."""
    return hasattr(model, "moe_layer_names")


def has_experts(model: Any) -> bool:
    return is_ours(model) and bool(model.moe_layer_names)
