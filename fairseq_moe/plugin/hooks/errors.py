"""A bad flag or file needs its sentence, not a traceback through fairseq."""

import sys
from typing import Any

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import InputError, SettingError


@around(sys, "excepthook")
def _report_plainly(report: Function, *exception: Any) -> None:
    error = exception[1]
    for cause in (error, error.__context__):  # The trainer wraps errors from loading a model.
        if isinstance(cause, SettingError | InputError):
            print(f"error: {cause}", file=sys.stderr)
            return
    report(*exception)
