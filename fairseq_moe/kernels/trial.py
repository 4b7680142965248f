"""Tries a GPU kernel before it is trusted."""

import logging
from collections.abc import Callable

import torch

from fairseq_moe.errors import in_one_line
from fairseq_moe.kernels.dtypes import no_autocast

logger = logging.getLogger(__name__)


def passes_trial(name: str, device: torch.device, agrees: Callable[[], bool]) -> bool:
    """Whether it compiles there and `agrees` with plain torch. If not, one line says why."""
    if device.type == "meta":
        return True
    try:
        with torch.no_grad(), no_autocast(device):
            if agrees():
                return True
        cause = "it disagrees with plain torch"
    except Exception as error:  # A compiler or a driver can raise anything.
        cause = in_one_line(error)
    logger.warning("this run does without %s, which fails on %s (%s)", name, device, cause)
    return False
