"""The model's MoE flags, and the plan of expert layers that they describe."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import Field, dataclass, fields
from typing import Any, get_args

from fairseq_moe.errors import SettingError, flag
from fairseq_moe.moe.config import ROUTERS, MoEConfig
from fairseq_moe.settings import SIDES, check_limits, setting, setting_name


@dataclass(frozen=True)
class ModelFlags:
    """The flags that concern the whole model. `MoEConfig` has those of a layer."""

    moe_freq: int = setting(2, "every Nth layer is MoE; 0 = none", minimum=0)
    encoder_moe_freq: int | None = setting(None, "replaces --moe-freq in the encoder", minimum=0)
    decoder_moe_freq: int | None = setting(None, "replaces --moe-freq in the decoder", minimum=0)
    moe_expert_ffn_dim: int | None = setting(
        None, "hidden width of an expert; unset = the dense width", minimum=1
    )
    moe_top1_expert: bool = setting(False, "the same as --moe-top-k 1", scope="run")
    moe_search: str = setting(
        "auto", "auto is the fast search where it applies", choices=("auto", "fairseq"), scope="run"
    )
    moe_precision: str | None = setting(
        None, "for decoding, through --model-overrides", choices=("bf16", "int8"), scope="run"
    )

    def __post_init__(self) -> None:
        check_limits(self)


FLAGS: dict[str, Field] = {
    **{setting_name(declared, "moe_"): declared for declared in fields(MoEConfig)},
    **{declared.name: declared for declared in fields(ModelFlags)},
}


def value_type(declared: Field) -> Any:
    return (get_args(declared.type) or (declared.type,))[0]


def add_flags(parser: ArgumentParser) -> None:
    for name, declared in FLAGS.items():
        kind, notes = value_type(declared), declared.metadata
        if kind is bool:
            parser.add_argument(
                flag(name), action=BooleanOptionalAction, default=SUPPRESS, help=notes["help"]
            )
        else:
            help = f"{notes['help']} (default: {declared.default})"
            parser.add_argument(flag(name), type=kind, choices=notes.get("choices"), help=help)


def _read(config_class: type, args: Namespace, prefix: str = "") -> Any:
    values = {}
    for declared in fields(config_class):
        name, kind = setting_name(declared, prefix), value_type(declared)
        value = values[declared.name] = getattr(args, name, declared.default)
        # YAML and --model-overrides bypass the parser's types.
        if value != declared.default and type(value) not in (kind, int if kind is float else kind):
            raise SettingError(
                f"{flag(name)} cannot be {value!r}; give it a {kind.__name__} value."
            )
    return config_class(**values)


def origins_key(side: str) -> str:
    """The setting that says which layers of the trained model a pruned one has kept."""
    return f"moe_{side}_layer_origins"


def layer_origins(args: Namespace, side: str) -> list[int]:
    return list(getattr(args, origins_key(side), None) or range(getattr(args, f"{side}_layers")))


@dataclass(frozen=True)
class ExpertPlan:
    flags: ModelFlags
    moe: MoEConfig
    layers: dict[str, list[MoEConfig | None]]
    """For each side, one entry a layer; None for a dense one."""

    @classmethod
    def from_args(cls, args: Namespace) -> "ExpertPlan":
        flags, moe = _read(ModelFlags, args), _read(MoEConfig, args, "moe_")
        if flags.moe_top1_expert and moe.top_k != 1:
            raise SettingError(f"--moe-top1-expert contradicts --moe-top-k {moe.top_k}; drop one.")
        layers = {}
        for side in SIDES:
            frequency = getattr(args, frequency_key(args, side))
            origins = layer_origins(args, side)
            layers[side] = [
                moe if frequency and (i + 1) % frequency == 0 else None for i in origins
            ]
        _refuse_idle_frequencies(args, layers)
        if ROUTERS[moe.router].reads_whole_sentence and any(layers["decoder"]):
            raise SettingError(
                f"--moe-router {moe.router} would read future words in the decoder; "
                "add --decoder-moe-freq 0."
            )
        if moe.route_by == "sentence" and args.encoder_embed_dim != args.decoder_embed_dim:
            raise SettingError(
                "--moe-route-by sentence routes the decoder by the encoder's output; "
                "make --decoder-embed-dim equal --encoder-embed-dim."
            )
        return cls(flags, moe, layers)


def frequency_key(args: Namespace, side: str) -> str:
    return "moe_freq" if getattr(args, f"{side}_moe_freq", None) is None else f"{side}_moe_freq"


def _refuse_idle_frequencies(args: Namespace, layers: dict[str, list[MoEConfig | None]]) -> None:
    for key in {frequency_key(args, side) for side in SIDES}:
        sides = [side for side in SIDES if frequency_key(args, side) == key]
        pruned = any(getattr(args, origins_key(side), None) for side in sides)
        if getattr(args, key) and not pruned and not any(any(layers[side]) for side in sides):
            raise SettingError(
                f"{flag(key)} {getattr(args, key)} is more than the number of layers, so none "
                "would have experts; lower it, or set it to 0 for dense layers."
            )
