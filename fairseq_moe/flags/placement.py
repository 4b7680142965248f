"""Which layers a model keeps, and which of them have experts."""

from typing import Any

from fairseq_moe.errors import SettingError, flag
from fairseq_moe.flags.declared import Flags


def placement_key(flags: Flags, side: str) -> str:
    """The flag that places this side's experts."""
    own = [key for key in (f"{side}_moe_layers", f"{side}_moe_freq") if flags.get(key) is not None]
    if len(own) > 1:
        raise SettingError(f"{flag(own[0])} contradicts {flag(own[1])}; drop one.")
    return own[0] if own else "moe_freq"


def moe_layers(flags: Flags, side: str) -> list[int]:
    """From 0, before any are pruned."""
    key, count = placement_key(flags, side), flags[f"{side}_layers"]
    if key.endswith("layers"):
        return _layer_list(key, flags[key], count)
    frequency = flags.get(key) or 0
    return list(range(frequency - 1, count, frequency)) if frequency else []


def kept_layers(flags: Flags, side: str) -> list[int]:
    key, count = f"{side}_layers_to_keep", flags[f"{side}_layers"]
    return (
        _layer_list(key, flags[key], count)
        if flags.get(key) not in (None, "", [])
        else [*range(count)]
    )


def refuse_idle_frequencies(flags: Flags, sides: tuple[str, ...]) -> None:
    for key in {placement_key(flags, side) for side in sides}:
        placed = [moe_layers(flags, side) for side in sides if placement_key(flags, side) == key]
        if flags[key] and not any(placed):
            raise SettingError(
                f"{flag(key)} {flags[key]} is more than the number of layers, so none "
                "would have experts; lower it, or set it to 0 for dense layers."
            )


def layer_numbers(value: Any) -> list[str]:
    """Of "1,3", [1, 3] or 1."""
    return [word.strip() for word in str(value).strip("[]()").split(",") if word.strip()]


def _layer_list(key: str, value: Any, count: int) -> list[int]:
    numbers = layer_numbers(value)
    if not numbers or not all(word.isdecimal() and int(word) < count for word in numbers):
        raise SettingError(
            f"{flag(key)} cannot be {value!r}; list layers from 0 to {count - 1}, with commas."
        )
    return sorted(set(map(int, numbers)))
