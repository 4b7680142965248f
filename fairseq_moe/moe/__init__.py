"""The Mixture-of-Experts layer, in plain torch."""

from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.moe.layer import MoELayer
from fairseq_moe.moe.losses import balance_loss, z_loss
from fairseq_moe.moe.routing import Routing

__all__ = ["MoEConfig", "MoELayer", "Routing", "balance_loss", "z_loss"]
