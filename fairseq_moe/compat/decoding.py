"""Repairs of fairseq 0.12.2's decoding."""

from typing import Any

from fairseq.ngram_repeat_block import NGramRepeatBlock
from torch import Tensor

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.search.rules import ban_repeats


@around(NGramRepeatBlock, "forward")
def _block_repeats(
    _: Function, blocker: Any, tokens: Tensor, lprobs: Tensor, bsz: int, beam_size: int, step: int
) -> Tensor:
    """Without its CUDA extension, fairseq compares padding, and so bans nothing."""
    ban_repeats(lprobs, tokens[:, 1 : step + 1], blocker.no_repeat_ngram_size)
    return lprobs
