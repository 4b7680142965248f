"""Keeps fairseq's NaN detector from crashing, and so hiding the error that it reports."""

from typing import Any

from fairseq.nan_detector import NanDetector

from fairseq_moe.compat.patching import Function, around


@around(NanDetector, "__init__")
def _watch_the_forward_pass_only(
    init: Function, detector: Any, model: Any, forward: bool, *_: bool
) -> None:
    """On torch 2, its backward hooks fail on a module that returns more than tensors."""
    init(detector, model, forward, backward=False)
