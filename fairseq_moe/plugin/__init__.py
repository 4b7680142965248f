"""Importing this package repairs fairseq and registers the model and the criterion with it."""

from fairseq_moe.compat.patching import REGISTRY
from fairseq_moe.plugin import architectures, patches  # noqa: F401
from fairseq_moe.plugin.model import MoETransformerModel

__all__ = ["MoETransformerModel"]

REGISTRY.apply(*patches.MODULES)
