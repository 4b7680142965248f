"""Importing this package repairs fairseq and registers the models and the criterion with it."""

from fairseq_moe.compat.patching import REGISTRY
from fairseq_moe.plugin import fork_criterion, patches  # noqa: F401
from fairseq_moe.plugin.language_model import MoELanguageModel
from fairseq_moe.plugin.translation import MoETransformerModel

__all__ = ["MoELanguageModel", "MoETransformerModel"]

REGISTRY.apply(*patches.MODULES)
