"""fairseq's datasets use `np.compat.long`, which numpy 2 has removed."""

from types import SimpleNamespace

import numpy as np
from fairseq.data import language_pair_dataset, token_block_dataset

from fairseq_moe.compat.patching import Overlay, Substitute

_restore_long = Substitute(
    (language_pair_dataset, token_block_dataset),
    "np",
    Overlay(np, compat=SimpleNamespace(long=int)),
)
