"""Declares a setting once, with its default, help text and limits."""

from collections.abc import Sequence
from dataclasses import Field, field, fields
from typing import Any

from fairseq_moe.errors import SettingError, flag, require_at_least, require_choice

SIDES = ("encoder", "decoder")
PRECISIONS = ("fp32", "fp16", "bf16", "int8")
REPAIR_STEPS = 1000


def placement_flags(side: str, layers: Sequence[int]) -> dict[str, Any]:
    """The flags that give experts to exactly these layers of the encoder or the decoder."""
    listed = ",".join(map(str, layers))
    return {f"{side}_moe_layers": listed or None, f"{side}_moe_freq": None if layers else 0}


def setting(default: Any, help: str, **notes: Any) -> Any:
    """The notes are `choices`, `minimum`, `below`, `name` where that of its flag differs, and `scope`.

    By default a trained model's weights fix a setting. With the scope "adjustable" a later run
    inherits it, but may change it. With "run", each run chooses it afresh.
    """
    return field(default=default, metadata={"help": help, **notes})


def setting_name(declared: Field, prefix: str) -> str:
    return declared.metadata.get("name", prefix + declared.name)


def check_limits(config: Any, prefix: str = "") -> None:
    """Hold every `setting` of a dataclass to its limits."""
    for declared in fields(config):
        name, value = setting_name(declared, prefix), getattr(config, declared.name)
        limits = declared.metadata
        if value == declared.default:
            continue
        if "choices" in limits:
            require_choice(name, value, limits["choices"])
        if "minimum" in limits:
            require_at_least(name, value, limits["minimum"])
        if "below" in limits and value >= limits["below"]:
            raise SettingError(f"{flag(name)} cannot be {value}; set it below {limits['below']}.")
