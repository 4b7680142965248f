"""What makes a `Transformer` a fairseq model, whichever its family."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from fairseq import utils
from fairseq.distributed import fsdp_wrap
from fairseq.models import BaseFairseqModel
from fairseq.models.transformer import DEFAULT_MIN_PARAMS_TO_WRAP
from torch import Tensor, nn

from fairseq_moe.checkpoints.fitting import fit_to, keep_layers
from fairseq_moe.checkpoints.migrations import describe_ours
from fairseq_moe.errors import SettingError, require_file
from fairseq_moe.flags.declared import FLAGS, Flags
from fairseq_moe.flags.placement import kept_layers
from fairseq_moe.flags.typed import Vocabulary, read_config
from fairseq_moe.parallel.mesh import ExpertGroups, expert_groups
from fairseq_moe.plugin.cards import (
    flags_of,
    loaded_card,
    require_fit,
    require_languages,
    tokeniser_for,
)
from fairseq_moe.plugin.config.containers import flat_flags
from fairseq_moe.plugin.config.families import Family
from fairseq_moe.plugin.freezing import freeze_all_but, trained_parts
from fairseq_moe.plugin.stacks import DecoderAdapter, EncoderAdapter
from fairseq_moe.search.searcher import SharedSearcher
from fairseq_moe.settings import placement_flags
from fairseq_moe.transformer.dropout import Dropout
from fairseq_moe.transformer.inference import prepare_for_decoding
from fairseq_moe.transformer.layer import Layer
from fairseq_moe.transformer.model import Transformer
from fairseq_moe.transformer.stack import StackOutput

Score = Callable[[StackOutput, nn.Linear], Any]
# A subclass of fairseq's transformer replaces these.
STOCK_BUILDERS = ("build_embedding", "build_encoder", "build_decoder")

logger = logging.getLogger(__name__)


class MoEModel(Transformer, BaseFairseqModel):
    family: ClassVar[Family]
    encoder_class, decoder_class = EncoderAdapter, DecoderAdapter
    decoder: DecoderAdapter
    _is_generation_fast = False
    shared_searcher: SharedSearcher | None = None
    """Set once the weights are fixed."""

    def __init__(self, flags: Flags, task: Any, language_tags: Any = None) -> None:
        words = {"encoder": task.source_dictionary, "decoder": task.target_dictionary}
        # A language model may score only some of the words that it reads.
        sizes = {side: len(words[side].symbols) for side in words} | {
            "output": len(words["decoder"])
        }
        self.flags = flags
        vocabulary = Vocabulary(sizes, language_tags or {})
        super().__init__(read_config(flags, self.family.sides, vocabulary))
        if parts := trained_parts(flags["moe_train_only"]):
            freeze_all_but(self, parts)
        for side, stack in self.stacks().items():
            vars(stack).update(
                dictionary=words[side], max_length=self.config.stacks[side].max_length
            )
            if path := flags.get(f"{side}_embed_path"):
                require_file(Path(path), f"--{side}-embed-path")
                utils.load_embedding(utils.parse_embedding(path), words[side], stack.embed_tokens)

    @classmethod
    def add_args(cls, parser: Any) -> None:
        cls.family.add_flags(parser)

    @classmethod
    def build_model(cls, settings: Any, task: Any) -> "MoEModel":
        for name in filter(partial(hasattr, cls), STOCK_BUILDERS):
            raise SettingError(
                f"{cls.__name__}.{name} would never be called; change the built model in __init__."
            )
        if card := loaded_card(task):
            require_languages(card, task)
            require_fit(card, task)
        # For the commands that read raw text, which ask the task for a tokeniser.
        task.moe_tokeniser = tokeniser_for(card, flags_of(task))
        logging.getLogger("fairseq_cli.train").addFilter(_is_not_a_count_of_no_shards)
        flags = flat_flags(settings)
        if flags.get("moe_no_sinusoids"):
            logger.warning(
                "this model learnt without positions, under fairseq-moe 0.1.0 on fairseq's main; "
                "it translates as it did, and a newly trained one will translate far better"
            )
        return cls(dict.fromkeys(FLAGS) | flags, task)

    def wrap_layer(self, layer: Layer) -> nn.Module:
        least = self.flags.get("min_params_to_wrap", DEFAULT_MIN_PARAMS_TO_WRAP)
        return fsdp_wrap(layer, min_num_params=0 if self.config.checkpoint_activations else least)

    def run(
        self,
        source: Tensor | None,
        previous: Tensor,
        score: Score | None = None,
        allow_padding: bool = False,
        features_only: bool = False,
        alignment_heads: int | None = None,
        return_all_hiddens: bool = True,
        **options: Any,
    ) -> tuple[Any, dict[str, Any]]:
        """Logits (B, L, V), and fairseq's extras plus `routings`: a `Routing` by layer name.

        `score(output, output_layer)` takes the place of the logits. A loss computed that way is
        part of the forward pass, where DistributedDataParallel can see the weight being used.
        It may `allow_padding` among the rows, as in `features`.
        """
        decoder = self.decoder
        languages = None if source is None else self.target_languages(source, previous)
        if score is not None:
            output = self.features(source, previous, languages, allow_padding)
            return score(output, decoder.output_projection), {"routings": output.routings}
        wanted = decoder.wanted(return_all_hiddens=return_all_hiddens, **options)
        x, extra = decoder.padded(
            self.features(source, previous, languages, **wanted), alignment_heads
        )
        return x if features_only else decoder.output_layer(x), extra

    def target_languages(self, source: Tensor, target: Tensor | None = None) -> Tensor | None:
        """For routing by language: each sentence's place in the list of them."""
        return None

    def blank_rows(self, source: Tensor) -> list[int]:
        """The sentences that need no answer."""
        return []

    def flags_to_save(self) -> Flags:
        """How a checkpoint's flags differ from this run's: it must open on any hardware, as it is."""
        flags: Flags = {"moe_expert_parallel_size": 1, "moe_kernel": "auto", "moe_compile": False}
        for side in self.pruned_layers():
            stack = self.config.stacks[side]
            flags |= {f"{side}_layers": stack.layer_count, f"{side}_layers_to_keep": None}
            flags |= placement_flags(side, stack.moe_layers)
        return flags

    def pruned_layers(self) -> dict[str, list[int]]:
        """For each side from which this run drops layers, those that it keeps."""
        kept = {side: kept_layers(self.flags, side) for side in self.family.sides}
        return {side: kept[side] for side in kept if len(kept[side]) < self.flags[f"{side}_layers"]}

    def load_state_dict(self, state_dict: Any, strict: bool = True, *_: Any, **__: Any) -> Any:
        """fairseq would prune by the flags that it passes here, a second time."""
        return BaseFairseqModel.load_state_dict(self, state_dict, strict)

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        for side, kept in self.pruned_layers().items():
            keep_layers(state_dict, side, kept)
        fit_to(self, state_dict)

    def make_generation_fast_(
        self, retain_dropout: bool = False, retain_dropout_modules: Any = None, **options: Any
    ) -> None:
        super().make_generation_fast_(**options)
        for name, module in self.named_modules() if retain_dropout else ():
            if isinstance(module, Dropout):
                named = (
                    retain_dropout_modules is None or _stock_owner(name) in retain_dropout_modules
                )
                module.acts_in_evaluation = named

    def prepare_for_inference_(self, cfg: Any) -> None:
        """fairseq forbids training after this call, so the weights are fixed."""
        super().prepare_for_inference_(cfg)
        precision = self.flags["moe_precision"]
        # The hub passes the training run's settings, whose --bf16 is no request about decoding.
        if not describe_ours(cfg.get("model")):
            asked = {name for name in ("fp16", "bf16") if cfg.common[name]}
            if len(asked) > 1:
                raise SettingError("--fp16 contradicts --bf16; drop one.")
            if precision and asked - {precision}:
                raise SettingError(
                    f"moe_precision {precision} contradicts --fp16 or --bf16; drop one."
                )
            precision = "bf16" if "bf16" in asked else precision
        prepare_for_decoding(self, precision, self.config.compile)
        self.shared_searcher = SharedSearcher()

    def refuse_decoding_precision(self) -> None:
        if self.flags["moe_precision"]:
            raise SettingError("--moe-precision is for translating; to train or validate, drop it.")


def is_ours(model: Any) -> bool:
    """Unlike `isinstance`, it sees through fairseq's distributed wrappers."""
    return isinstance(getattr(model, "family", None), Family)


def has_experts(model: Any) -> bool:
    return is_ours(model) and any(stack.moe_layers for stack in model.config.stacks.values())


def groups_of(model: Any) -> ExpertGroups | None:
    """None unless the model's experts are sharded."""
    ranks = model.config.moe.expert_parallel_size if is_ours(model) else 1
    return expert_groups(ranks) if ranks > 1 else None


def _stock_owner(dropout_name: str) -> str:
    """The stock class that holds such a dropout, by which --retain-dropout-modules names it."""
    if "_attn." in dropout_name:
        return "MultiheadAttention"
    side = dropout_name.partition(".")[0].title()
    return f"Transformer{side}LayerBase" if ".layers." in dropout_name else f"Transformer{side}"


def _is_not_a_count_of_no_shards(record: logging.LogRecord) -> bool:
    """fairseq calls only sharded weights experts."""
    return not str(record.msg).startswith("num. expert model params: 0 ")
