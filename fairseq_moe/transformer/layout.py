"""Moves between a padded batch (B, L, ...) and its real tokens (T, ...)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fairseq_moe.kernels.counting import counting


@dataclass(frozen=True)
class Layout:
    sentences: int
    length: int
    real_index: Tensor | None = None
    """(T) Where the real tokens lie in the flattened batch. None if no row is dropped."""
    visible: Tensor | None = None
    """(B, 1, 1, L) An attention mask that hides the padding. None if nothing is padded."""
    padding: Tensor | None = None
    """(T) True for the rows that are padding. None if it has been dropped."""

    @classmethod
    def of(
        cls, padding_mask: Tensor, keep_padding: bool = False, one_form: bool = False
    ) -> "Layout":
        """To drop the padding, the host must read where it is.

        With `one_form`, a batch that has no padding looks like any other, as a compiled layer needs.
        """
        sentences, length = padding_mask.shape
        real = ~padding_mask
        if keep_padding:
            return cls(sentences, length, None, real[:, None, None, :], padding_mask.flatten())
        real_index = real.flatten().nonzero().squeeze(1)
        if len(real_index) == real.numel() and not one_form:
            return cls(sentences, length)
        return cls(sentences, length, real_index, real[:, None, None, :])

    def sentence_of_token(self, device: torch.device) -> Tensor:
        """(T)"""
        index = self.real_index
        if index is None:
            index = counting(self.sentences * self.length, device)
        return index // self.length

    def causal(self, device: torch.device) -> Tensor:
        """Like `visible`, but it also hides each token's future."""
        places = counting(self.length, device)
        past = places <= places[:, None]
        if self.visible is None:
            return past
        return past & (self.visible | ~self.visible.mT)  # Padding on the left must see something.

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.real_index is None else flat.index_select(0, self.real_index)

    def unpack(self, tokens: Tensor, *token_shape: int) -> Tensor:
        """Dropped padding comes back as zeros. Each token keeps its shape, unless given another."""
        if self.real_index is not None:
            zeros = tokens.new_zeros(self.sentences * self.length, *tokens.shape[1:])
            tokens = zeros.index_copy_(0, self.real_index, tokens)
        return tokens.view(self.sentences, self.length, *(token_shape or tokens.shape[1:]))
