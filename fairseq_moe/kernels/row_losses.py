"""From a chunk of logits to each row's losses, and in their place the gradient."""

from functools import cache, partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_moe.kernels import hardware
from fairseq_moe.kernels.operators import launcher, operator
from fairseq_moe.kernels.trial import passes_trial


class Wanted(NamedTuple):
    confidence: float
    """The weight of the right word."""
    consistency: float
    """If not 0, the rows come in pairs, and each row's loss gains this times the pair's divergence."""
    count_correct: bool
    with_gradient: bool


class RowLosses:
    """It keeps its buffers, since new ones would wander through the heap and out of the cache."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._buffers: dict[str, Tensor] = {}

    def __call__(self, logits: Tensor, words: Tensor, out: Tensor) -> None:
        """(N, V), (N) -> `out` (4, N): each row's normaliser, negative log-likelihood, whether it
        is right, and the mean under it of its logits less its partner's.

        The last two stay as they are unless wanted. The gradient leaves out label smoothing's floor.
        """
        if _is_fused(logits.device, logits.dtype):
            _fused(logits, words, out, *self._wanted)
        else:
            self.plain(logits, words[:, None], out)

    def plain(self, rounded: Tensor, words: Tensor, out: Tensor) -> None:
        wanted, (normaliser, nll, right, mean_gap) = self._wanted, out
        logits = rounded
        if rounded.dtype != torch.float32:
            logits = self._buffer("logits", rounded).copy_(rounded)
        if wanted.count_correct:
            torch.eq(logits.argmax(1), words[:, 0], out=right)
        if wanted.consistency:
            gaps = self._buffer("gaps", logits)
            torch.sub(logits[::2], logits[1::2], out=gaps[::2])
            torch.neg(gaps[::2], out=gaps[1::2])
        chosen, largest = logits.gather(1, words)[:, 0], logits.amax(1)
        probabilities = torch.softmax(logits, 1, out=logits)
        torch.sub(largest, probabilities.amax(1).log_(), out=normaliser)
        torch.sub(normaliser, chosen, out=nll)
        if wanted.consistency:
            # For a row p with partner q and gaps d, the gradient gains p (1 + d - mean) - q.
            torch.sum(gaps.mul_(probabilities), 1, out=mean_gap)
            gaps[::2].sub_(probabilities[1::2])
            gaps[1::2].sub_(probabilities[::2])
            probabilities.mul_(1 + wanted.consistency * (1 - mean_gap[:, None]))
            probabilities.add_(gaps, alpha=wanted.consistency)
        if wanted.with_gradient:
            probabilities.scatter_add_(1, words, chosen.new_full(words.shape, -wanted.confidence))
            rounded.copy_(probabilities)

    def _buffer(self, name: str, like: Tensor) -> Tensor:
        """The first chunk is the largest."""
        if name not in self._buffers:
            self._buffers[name] = torch.empty_like(like, dtype=torch.float32)
        return self._buffers[name][: len(like)]


_fused = operator(
    "row_losses(Tensor(a!) logits, Tensor words, Tensor(b!) out, float confidence,"
    " float consistency, bool count_correct, bool with_gradient) -> ()",
    launcher("gpu.row_losses", "row_losses"),
    lambda *_: None,
)


@cache
def _is_fused(device: torch.device, dtype: torch.dtype) -> bool:
    if not (hardware.runs_triton(device) and hardware.has_triton()):
        return False
    return passes_trial("the loss's Triton kernel", device, partial(agrees, device, dtype))


def agrees(device: torch.device, dtype: torch.dtype, vocabulary: int = 5001) -> bool:
    """Whether the fused kernel gives what the plain operations give."""
    random = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(6, vocabulary, generator=random, device="cpu")).to(device, dtype)
    words = torch.cat((logits[:3].argmax(1), logits[3:].argmin(1)))
    for consistency, with_gradient in product((0.0, 0.7), (True, False)):
        wanted = Wanted(0.9, consistency, True, with_gradient)
        actual, expected = ((logits.clone(), logits.new_zeros(4, 6).float()) for _ in range(2))
        _fused(actual[0], words, actual[1], *wanted)
        RowLosses(wanted).plain(expected[0], words[:, None], expected[1])
        if not torch.allclose(actual[1], expected[1], 1e-4, 1e-4):
            return False
        if with_gradient and not torch.allclose(actual[0], expected[0], 0.01, 1e-5):
            return False
    return True
