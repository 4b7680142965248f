"""Mixture-of-Experts translation models for unmodified fairseq.

Shapes throughout: T tokens, D model width, F hidden width, E experts, K choices a token,
B sentences, L sentence length, H heads, V vocabulary.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fairseq_moe.moe import (
        Gated,
        Hints,
        MoEConfig,
        MoELayer,
        Router,
        Routing,
        balance_loss,
        register_router,
        z_loss,
    )
    from fairseq_moe.translator import Translator

__all__ = [
    "Gated",
    "Hints",
    "MoEConfig",
    "MoELayer",
    "Router",
    "Routing",
    "Translator",
    "balance_loss",
    "register_router",
    "z_loss",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `fairseq-moe --help` does not wait for torch.
    if name in __all__:
        part = "translator" if name == "Translator" else "moe"
        return getattr(import_module(f"fairseq_moe.{part}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
