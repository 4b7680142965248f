"""The Mixture-of-Experts layer, in plain torch."""

from fairseq_moe.moe import routers  # noqa: F401
from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.moe.experts import Gated
from fairseq_moe.moe.layer import MoELayer
from fairseq_moe.moe.losses import balance_loss, z_loss
from fairseq_moe.moe.record import Hints, Routing
from fairseq_moe.moe.routers.base import Router, register_router

__all__ = [
    "Gated",
    "Hints",
    "MoEConfig",
    "MoELayer",
    "Router",
    "Routing",
    "balance_loss",
    "register_router",
    "z_loss",
]
