"""The two kinds of model, each with the flags and the defaults of its stock twin."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models import ARCH_CONFIG_REGISTRY
from fairseq.models.transformer import TransformerModel, base_architecture
from fairseq.models.transformer_lm import TransformerLanguageModelConfig

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.migrations import describe_ours
from fairseq_moe.errors import SettingError
from fairseq_moe.flags.declared import FLAGS, OF_ITS_ORIGIN, Flags, add_flags
from fairseq_moe.flags.fork import FORK_FLAGS, add_fork_flags
from fairseq_moe.flags.typed import UNSUPPORTED, architecture
from fairseq_moe.plugin.config.containers import flat_flags, store
from fairseq_moe.settings import SIDES
from fairseq_moe.transformer.activations import ACTIVATIONS

OUR_KEYS = {*FLAGS, *FORK_FLAGS, *OF_ITS_ORIGIN}


@dataclass(frozen=True)
class Family:
    sides: tuple[str, ...]
    add_stock_flags: Callable[[Any], None]
    fill_stock_defaults: Callable[[Namespace], None]

    @property
    def name(self) -> str:
        return architecture(self.sides)

    def add_flags(self, parser: Any) -> None:
        self.add_stock_flags(parser)
        parser._option_string_actions["--activation-fn"].choices = list(ACTIVATIONS)
        add_flags(parser)
        add_fork_flags(parser)

    def said_flags(self, words: list[str]) -> Flags:
        parser = ArgumentParser(add_help=False, allow_abbrev=False, argument_default=SUPPRESS)
        self.add_flags(parser)
        return vars(parser.parse_known_args(words)[0])

    @cached_property
    def keys(self) -> set[str]:
        """Every setting that such a model can have, on either fairseq."""
        parser = ArgumentParser()
        self.add_stock_flags(parser)
        return {*OUR_KEYS, *UNSUPPORTED, *vars(parser.parse_args([])), "_name", "decoder_input_dim"}

    def with_stock_defaults(self, flags: Flags) -> Flags:
        args = Namespace(**flags)
        self.fill_stock_defaults(args)
        return vars(args)

    def fill_defaults(
        self, settings: Any, sizes: Callable[[Namespace], None] | None = None
    ) -> None:
        """What fairseq asks of an architecture: to add each missing setting, in place."""
        args = Namespace(**flat_flags(settings))
        if not isinstance(settings, Namespace):  # No parser has seen a recipe's keys.
            self.refuse_unknown(vars(args))
        (sizes or self.fill_stock_defaults)(args)
        defaults = {name: declared.default for name, declared in FLAGS.items()}
        if getattr(args, "moe_top1_expert", False):
            defaults["moe_top_k"] = 1
        store(settings, defaults | {"base_layers": 0} | vars(args))  # The trainer reads the last.

    def refuse_unknown(self, keys: Iterable[str], also_known: Iterable[str] = ()) -> None:
        known = {*self.keys, *also_known}
        for key in (key for key in keys if key not in known):
            nearest = get_close_matches(key, known, n=1, cutoff=0)[0]
            raise SettingError(f"{self.name} has no setting {key}; the nearest is {nearest}.")


def _add_language_model_flags(parser: Any) -> None:
    gen_parser_from_dataclass(parser, TransformerLanguageModelConfig(), delete_default=True)
    # The task's flags too, but they size the learned positions.
    parser.add_argument("--tokens-per-sample", type=int, help="the most tokens in a sample")
    parser.add_argument("--max-target-positions", type=int, help="default: --tokens-per-sample")


def _fill_language_model_defaults(args: Namespace) -> None:
    for name, value in asdict(TransformerLanguageModelConfig()).items():
        if name != "_name" and not str(value).startswith("${"):
            vars(args).setdefault(name, value)


TRANSLATION = Family(SIDES, TransformerModel.add_args, base_architecture)
LANGUAGE_MODEL = Family(("decoder",), _add_language_model_flags, _fill_language_model_defaults)


def family_of(checkpoint: Checkpoint) -> Family:
    return TRANSLATION if checkpoint.has_encoder else LANGUAGE_MODEL


def with_its_own_defaults(checkpoint: Checkpoint) -> Flags:
    """A stock model's flags as fairseq reads them: an old checkpoint lacks those added since."""
    args = Namespace(**flat_flags(checkpoint.settings()))
    if describe_ours(args):
        return vars(args)
    if checkpoint.has_encoder and (fill := ARCH_CONFIG_REGISTRY.get(getattr(args, "arch", None))):
        fill(args)
    if checkpoint.weights.get("decoder.version", [1])[0] <= 2:
        args.no_decoder_final_norm = "decoder.layer_norm.weight" not in checkpoint.weights
    return vars(args)
