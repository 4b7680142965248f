"""A rank that has run out of data replays a dummy batch, which must count for nothing.

fairseq 0.12.2 looks only at an update's last micro-batch: if that is a dummy, it discards the
sample sizes and logs of the real ones too, though their gradients stay.
"""

from typing import Any

from fairseq.trainer import Trainer

from fairseq_moe.compat.patching import Function, around, swapped


@around(Trainer, "train_step")
def _count_real_batches_only(step: Function, trainer: Any, samples: list, *rest: Any) -> Any:
    real = [sample for sample in samples if sample]
    if len(real) in (0, len(samples)):
        return step(trainer, samples, *rest)
    task_step = trainer.task.train_step

    def uncounted_if_dummy(*inputs: Any, **options: Any) -> tuple[Any, Any, dict[str, Any]]:
        loss, size, log = task_step(*inputs, **options)
        weight = int(not options["ignore_grad"])
        return loss, weight * size, {key: weight * value for key, value in log.items()}

    with swapped(trainer.task, "train_step", uncounted_if_dummy):
        return step(trainer, [{}] * (len(samples) - len(real)) + real, *rest)
