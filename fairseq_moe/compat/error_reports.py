"""Two error reporters that crash, and so hide the error."""

import os
from typing import Any

from fairseq.nan_detector import NanDetector

from fairseq_moe.compat.patching import Function, around

# On Python 3.10 and later, hydra 1.0 fails while it shortens a traceback.
os.environ.setdefault("HYDRA_FULL_ERROR", "1")


@around(NanDetector, "__init__")
def _watch_the_forward_pass_only(init: Function, detector: Any, model: Any, **_: bool) -> None:
    """On torch 2, its backward hooks fail on a module that returns more than tensors."""
    init(detector, model, backward=False)
