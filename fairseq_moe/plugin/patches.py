"""Every module that patches fairseq. Where two wrap one function, the later is outside."""

from fairseq_moe.compat import (
    batching,
    decoding,
    dummy_batches,
    launching,
    literals,
    mixed_precision,
    multilingual,
    nan_detector,
    old_numpy,
    resuming,
    safe_loading,
    stock_transformer,
    torchrun,
    unknown_words,
)
from fairseq_moe.plugin.hooks import (
    adam,
    command_line,
    generation,
    lockstep,
    master_weights,
    opening,
    plain_errors,
    saving,
    sharded_checkpoints,
    sharded_gradients,
    training,
)

MODULES = (
    torchrun,
    launching,
    safe_loading,
    literals,
    batching,
    dummy_batches,
    multilingual,
    nan_detector,
    old_numpy,
    mixed_precision,
    resuming,
    stock_transformer,
    decoding,
    command_line,
    opening,
    training,
    adam,
    master_weights,
    sharded_gradients,
    sharded_checkpoints,
    saving,  # Outside the slicing, so that other data is refused before any work.
    lockstep,
    generation,
    unknown_words,  # Outside the choice of a search, whose hypotheses it edits.
    plain_errors,
)
