"""Importing this package repairs fairseq and registers the model and the criterion with it."""

import sys
from typing import Any

from fairseq_moe.compat import (  # noqa: F401
    cpu_ranks,
    decoding,
    dummy_batches,
    multilingual,
    nan_detector,
    precision,
    resuming,
    safe_loading,
    stock_transformer,
)
from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import SettingError
from fairseq_moe.plugin import architectures, generator, training  # noqa: F401
from fairseq_moe.plugin.model import MoETransformerModel
from fairseq_moe.plugin.parallel import checkpoint, lockstep  # noqa: F401

__all__ = ["MoETransformerModel"]


@around(sys, "excepthook")
def _report_settings_plainly(
    report: Function, kind: type, error: BaseException, trace: Any
) -> None:
    """A bad flag needs its sentence, not a traceback through fairseq."""
    for cause in (error, error.__context__):  # The trainer wraps errors from loading a model.
        if isinstance(cause, SettingError):
            print(f"error: {cause}", file=sys.stderr)
            return
    report(kind, error, trace)
