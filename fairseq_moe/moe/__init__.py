"""The Mixture-of-Experts layer, in plain torch."""

from fairseq_moe.moe import routers  # noqa: F401
from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.moe.layer import MoELayer
from fairseq_moe.moe.losses import balance_loss, z_loss
from fairseq_moe.moe.router import Router, register_router
from fairseq_moe.moe.routing import Hints, Routing

__all__ = [
    "Hints",
    "MoEConfig",
    "MoELayer",
    "Router",
    "Routing",
    "balance_loss",
    "register_router",
    "z_loss",
]
