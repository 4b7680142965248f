"""Folders that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]

USER_DIR = _PACKAGE / "entry" / "fairseq_moe_user_dir"
# A wheel holds the recipes inside the package; a checkout holds them beside it.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)
