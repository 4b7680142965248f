"""Every module that patches fairseq. Where two wrap one function, the later is outside."""

from fairseq_moe.compat import (
    batching,
    decoding,
    dummy_batches,
    launching,
    literals,
    loading,
    multilingual,
    nan_detector,
    precision,
    resuming,
    stock_transformer,
    torchrun,
    unknown_words,
)
from fairseq_moe.plugin import adam
from fairseq_moe.plugin.hooks import (
    checkpoint_cards,
    command_line,
    errors,
    generation,
    lockstep,
    sharded_checkpoints,
    sharded_gradients,
    training,
)
from fairseq_moe.plugin.hooks import loading as own_loading

MODULES = (
    torchrun,
    launching,
    loading,
    literals,
    batching,
    dummy_batches,
    multilingual,
    nan_detector,
    precision,
    resuming,
    stock_transformer,
    decoding,
    command_line,
    own_loading,
    training,
    adam,
    sharded_gradients,
    sharded_checkpoints,
    checkpoint_cards,  # Outside the slicing, so that other data is refused before any work.
    lockstep,
    generation,
    unknown_words,  # Outside the choice of a search, whose hypotheses it edits.
    errors,
)
