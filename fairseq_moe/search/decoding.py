"""Models part-way through a batch, as the beam search sees them."""

import math

import torch
from numpy.typing import NDArray
from torch import Tensor

from fairseq_moe.kernels.dtypes import autocast
from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.transformer.cache import BeamCache
from fairseq_moe.transformer.decoder import Source
from fairseq_moe.transformer.model import Transformer


class ModelDecoding:
    def __init__(
        self, model: Transformer, tokens: Tensor, beam: int, languages: Tensor | None = None
    ) -> None:
        """`tokens` (B, L) are the source. A language model reads only their number."""
        self.decoder, sizes = model.decoder, model.config.decoder
        encoded = model.config.encoder and model.encoder.encode(tokens, languages)
        self.source = Source.of(encoded) if encoded else Source()
        shape = len(tokens), sizes.heads, 0, sizes.model_dim // sizes.heads
        empty = autocast(self.decoder.embed_tokens.weight.new_empty(shape))
        self.cache = BeamCache(sizes.layer_count, empty, beam)
        self.position, self.device = 0, tokens.device

    def logits(self, words: Tensor) -> Tensor:
        """(B, beams) -> (B, beams, V)"""
        features = self.decoder.step(words, self.position, self.source, self.cache).x
        self.position += 1
        return self.decoder.output_projection(features).unflatten(0, words.shape)

    def reorder(self, sentences: NDArray | None, parents: NDArray) -> None:
        self.cache.reorder(sentences, parents)
        if sentences is not None:
            self.source = self.source.select(on_device(sentences, self.device))


class EnsembleDecoding:
    def __init__(self, members: list[ModelDecoding], temperature: float) -> None:
        self.members, self.temperature = members, temperature

    def step(self, words: Tensor) -> Tensor:
        scores = [self._normalised(member.logits(words)) for member in self.members]
        if len(scores) == 1:
            return scores[0]
        return torch.stack(scores).logsumexp(0).sub_(math.log(len(scores)))

    def _normalised(self, logits: Tensor) -> Tensor:
        logits = (logits if self.temperature == 1 else logits.div_(self.temperature)).float()
        return torch.log_softmax(logits, -1, out=logits)

    def reorder(self, sentences: NDArray | None, parents: NDArray) -> None:
        for member in self.members:
            member.reorder(sentences, parents)
