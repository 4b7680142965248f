"""Ranks that share experts must enter the same exchanges, or all of them wait for ever."""

from typing import Any

import torch
import torch.distributed as dist
from fairseq.sequence_generator import SequenceGenerator
from fairseq.trainer import Trainer

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.plugin.model import groups_of, is_ours


def _end_the_job_when_memory_runs_out(step: Function, trainer: Any, *arguments: Any) -> Any:
    """fairseq would skip or repeat the batch on that rank alone."""
    batches, raise_oom = arguments
    together = trainer.data_parallel_world_size > 1 and is_ours(trainer.get_model())
    return step(trainer, batches, raise_oom or together)


_in_training = around(Trainer, "train_step")(_end_the_job_when_memory_runs_out)
_in_validation = around(Trainer, "valid_step")(_end_the_job_when_memory_runs_out)


@around(SequenceGenerator, "generate")
def _serve_until_all_have_finished(
    generate: Function, generator: Any, *args: Any, **kwargs: Any
) -> Any:
    """Under --eval-bleu, a rank whose sentences end first keeps its experts at work."""
    model = generator.model.single_model
    groups = groups_of(model)
    layers = (
        [layer.moe_layer for layer in model.decoder.layers if layer.moe_layer] if groups else []
    )
    if groups is None or not layers:
        return generate(generator, *args, **kwargs)
    nothing = layers[0].experts.fc2.bias.detach()[:0]

    def anyone_decoding(this_rank: bool) -> bool:
        count = torch.tensor([int(this_rank)], device=nothing.device)
        dist.all_reduce(count, group=groups.shards)
        return bool(count)

    with model.decoder.layers[0].register_forward_pre_hook(
        lambda *_: anyone_decoding(True) and None
    ):
        hypotheses = generate(generator, *args, **kwargs)
    with torch.no_grad():
        while anyone_decoding(False):
            for layer in layers:
                layer.experts(nothing, [0] * layer.config.expert_count)
    return hypotheses
