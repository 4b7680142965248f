"""Lets mBART's own fine-tuning task run, which reads its flags from where they no longer are."""

from typing import Any

from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask

from fairseq_moe.compat.patching import Function, around


@around(TranslationFromPretrainedBARTTask, "__init__")
def _keep_the_flags(init: Function, task: Any, args: Any, *rest: Any) -> None:
    init(task, args, *rest)
    task.args = args
