"""Declares the model's MoE flags, and adds them to a parser."""

from argparse import SUPPRESS, BooleanOptionalAction
from dataclasses import Field, dataclass, fields
from typing import Any, get_args

from fairseq_moe.errors import SettingError, flag
from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.settings import SIDES, check_limits, setting, setting_name

Flags = dict[str, Any]
"""Settings by their flat names, such as "encoder_layers"."""
GROUPS = (*SIDES, "quant_noise")
# No flags: only a migrated or an imported checkpoint has them.
OF_ITS_ORIGIN = {"moe_no_sinusoids", "moe_marian"}


@dataclass(frozen=True)
class ModelFlags:
    """The flags that concern the whole model. `MoEConfig` has those of a layer."""

    moe_freq: int = setting(2, "every Nth layer is MoE; 0 = none", minimum=0)
    encoder_moe_freq: int | None = setting(None, "replaces --moe-freq in the encoder", minimum=0)
    decoder_moe_freq: int | None = setting(None, "replaces --moe-freq in the decoder", minimum=0)
    encoder_moe_layers: str | None = setting(None, "the encoder's MoE layers from 0, such as 1,3")
    decoder_moe_layers: str | None = setting(None, "the decoder's MoE layers from 0, such as 1,3")
    moe_expert_ffn_dim: int | None = setting(
        None, "hidden width of an expert; unset = the dense width", minimum=1
    )
    moe_train_only: str | None = setting(
        None, "any of experts,routers,embeddings; the rest is frozen"
    )
    moe_top1_expert: bool = setting(False, "the same as --moe-top-k 1", scope="run")
    moe_compile: bool = setting(False, "compile training, or as an override decoding", scope="run")
    moe_search: str = setting(
        "auto", "auto is the fast search where it applies", choices=("auto", "fairseq"), scope="run"
    )
    moe_precision: str | None = setting(
        None, "for decoding, through --model-overrides", choices=("bf16", "int8"), scope="run"
    )

    def __post_init__(self) -> None:
        check_limits(self)


# A list of layers may come as a list, or as its one number. Other strings have their `choices`.
ACCEPTED: dict[type, tuple] = {float: (float, int), str: (str, list, tuple, int)}
FLAGS: dict[str, Field] = {
    **{setting_name(declared, "moe_"): declared for declared in fields(MoEConfig)},
    **{declared.name: declared for declared in fields(ModelFlags)},
}


def flattened(settings: dict[str, Any]) -> Flags:
    """A recipe may have its flags in groups, and null means that a flag is not given."""
    flags = dict(settings)
    for group in GROUPS:
        flags |= {f"{group}_{key}": value for key, value in (flags.pop(group, None) or {}).items()}
    return {key: value for key, value in flags.items() if value is not None}


def of_scope(scope: str) -> list[str]:
    return [name for name, declared in FLAGS.items() if declared.metadata.get("scope") == scope]


def value_type(declared: Field) -> Any:
    return (get_args(declared.type) or (declared.type,))[0]


def add_flags(parser: Any) -> None:
    for name, declared in FLAGS.items():
        kind, notes = value_type(declared), declared.metadata
        if kind is bool:
            parser.add_argument(
                flag(name), action=BooleanOptionalAction, default=SUPPRESS, help=notes["help"]
            )
        else:
            help = f"{notes['help']} (default: {declared.default})"
            parser.add_argument(flag(name), type=kind, choices=notes.get("choices"), help=help)


def read_flags(config_class: type, flags: Flags, prefix: str = "") -> Any:
    values = {}
    for declared in fields(config_class):
        name, kind = setting_name(declared, prefix), value_type(declared)
        value = values[declared.name] = flags.get(name, declared.default)
        # YAML and --model-overrides bypass the parser's types.
        if value != declared.default and type(value) not in ACCEPTED.get(kind, (kind,)):
            raise SettingError(
                f"{flag(name)} cannot be {value!r}; give it a {kind.__name__} value."
            )
    return config_class(**values)
