"""A bad flag or file needs its sentence, not a traceback through fairseq."""

import re
import sys
from typing import Any

from torch.multiprocessing import ProcessRaisedException

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import InputError, SettingError

OUR_ERROR = re.compile(r"^fairseq_moe\.errors\.\w+: (.*)", re.MULTILINE)


@around(sys, "excepthook")
def _report_plainly(report: Function, *exception: Any) -> None:
    error = exception[1]
    for cause in (error, error.__context__):  # The trainer wraps errors from loading a model.
        if isinstance(cause, SettingError | InputError):
            print(f"error: {cause}", file=sys.stderr)
            return
    # A spawned rank's error arrives as the text of its traceback.
    if isinstance(error, ProcessRaisedException) and (found := OUR_ERROR.search(str(error))):
        print(f"error: {found[1]}", file=sys.stderr)
        return
    report(*exception)
