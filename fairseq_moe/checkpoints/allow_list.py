"""Lets torch 2.6 and later read fairseq's checkpoints with `weights_only=True` left on."""

from argparse import Namespace
from typing import Any

import numpy as np
import torch

# The meters of --eval-bleu are numpy arrays and scalars. numpy 2 moved their constructors.
_NUMPY_CONSTRUCTORS: dict[str, Any] = {
    "_reconstruct": np.zeros(0).__reduce__()[0],
    "scalar": np.int64(0).__reduce__()[0],
}


class _OldMeter:
    """Before 0.10, fairseq pickled its meters. Nothing reads them."""


torch.serialization.add_safe_globals(
    [
        Namespace,
        *(
            (_OldMeter, f"fairseq.{module}.{kind}Meter")
            for module in ("meters", "logging.meters")
            for kind in ("Average", "Time", "Stopwatch")
        ),
        np.ndarray,
        np.dtype,
        *(type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")),
        *(
            (constructor, f"numpy.{core}.multiarray.{name}")
            for name, constructor in _NUMPY_CONSTRUCTORS.items()
            for core in ("core", "_core")
        ),
    ]
)
