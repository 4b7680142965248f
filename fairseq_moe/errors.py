"""The errors that a user can put right."""

from collections.abc import Collection
from pathlib import Path


class SettingError(ValueError):
    """Its message is one sentence that names the flag and the fix."""


def flag(name: str) -> str:
    """The command-line spelling of a setting."""
    return "--" + name.replace("_", "-")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in list(choices):
        raise SettingError(f"{flag(name)} cannot be {value!r}; use one of {', '.join(choices)}.")


def require_at_least(name: str, value: float, minimum: int) -> None:
    if not minimum <= value < float("inf"):
        raise SettingError(f"{flag(name)} cannot be {value}; set it to {minimum} or more.")


class InputError(ValueError):
    """Its message is one sentence that names the file and what is wrong with it."""


def require_file(path: Path, given_as: str = "") -> None:
    if not path.is_file():
        raise InputError(f"{given_as} {path} is not a file; check the path.".removeprefix(" "))


def not_a_number() -> InputError:
    return InputError(
        "the model's scores are NaN; use an earlier checkpoint if its training diverged, "
        "or drop --fp16 if that overflows."
    )


def in_one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
