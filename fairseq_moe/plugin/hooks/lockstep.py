"""Ranks that share experts must enter the same exchanges, or all of them wait for ever."""

from contextlib import ExitStack
from functools import partial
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
    """Under --eval-bleu, ranks encode and step unequally often, and each must serve the others."""
    model = generator.model.single_model
    groups = groups_of(model)
    if groups is None:
        return generate(generator, *args, **kwargs)
    by_stack = (
        (stack, [layer.moe_layer for layer in stack.layers if layer.moe_layer])
        for stack in model.stacks().values()
    )
    stacks = [(stack, layers) for stack, layers in by_stack if layers]
    device = model.decoder.embed_tokens.weight.device

    def serve_until_the_turn_of(own: int, *_: Any) -> None:
        """The first stack that any rank wants runs next. A rank that has finished wants none."""
        while True:
            wanted = torch.tensor([own], device=device)
            dist.all_reduce(wanted, dist.ReduceOp.MIN, group=groups.shards)
            if int(wanted) == own:
                return
            for layer in stacks[int(wanted)][1]:
                nothing = layer.experts.fc2.bias.detach()[:0]
                layer.experts(nothing, [0] * layer.config.expert_count)

    with ExitStack() as hooks:
        for index, (stack, _) in enumerate(stacks):
            hook = partial(serve_until_the_turn_of, index)
            hooks.enter_context(stack.layers[0].register_forward_pre_hook(hook))
        results = generate(generator, *args, **kwargs)
    with torch.no_grad():
        serve_until_the_turn_of(len(stacks))
    return results
