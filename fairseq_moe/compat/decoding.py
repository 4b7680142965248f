"""Repairs of fairseq's decoding."""

from typing import Any

from fairseq.data import data_utils
from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE
from fairseq.ngram_repeat_block import NGramRepeatBlock
from torch import Tensor

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.search.rules import ban_repeats
from fairseq_moe.text.pieces import join_pieces


@around(NGramRepeatBlock, "forward")
def _block_repeats(
    _: Function, blocker: Any, tokens: Tensor, lprobs: Tensor, bsz: int, beam_size: int, step: int
) -> Tensor:
    """Without its CUDA extension, fairseq compares padding, and so bans nothing."""
    ban_repeats(lprobs, tokens[:, 1 : step + 1], blocker.no_repeat_ngram_size)
    return lprobs


@around(data_utils, "post_process")
def _remove_byte_pieces(process: Function, sentence: str, symbol: str | None) -> str:
    """fairseq would leave a character that SentencePiece spells in bytes as <0xF0><0x9F>..."""
    return join_pieces(sentence) if symbol == "sentencepiece" else process(sentence, symbol)


@around(SentencepieceBPE, "decode")
def _decode_byte_pieces(_: Function, bpe: Any, x: str) -> str:
    return join_pieces(x)
