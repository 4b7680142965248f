"""Has the multilingual task place a source's tag as mBART has it: after the sentence's end."""

from typing import Any

import torch
from fairseq.data import AppendTokenDataset
from fairseq.data.multilingual.multilingual_data_manager import MultilingualDatasetManager
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from torch import Tensor

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.text.coding import EOS


def _is_asked(owner: Any) -> bool:
    """The task then replaces a source's last token with the tag, so it gets a second end."""
    return getattr(owner.args, "lang_tok_after_eos", False)


@around(MultilingualDatasetManager, "src_dataset_tranform_func")
def _end_the_data_twice(transform: Function, manager: Any, *rest: Any) -> Any:
    dataset = transform(manager, *rest)
    return AppendTokenDataset(dataset, EOS) if _is_asked(manager) else dataset


@around(TranslationMultiSimpleEpochTask, "build_dataset_for_inference")
def _end_the_input_twice(
    build: Function, task: Any, src_tokens: list[Tensor], src_lengths: Any, *rest: Any
) -> Any:
    if _is_asked(task):
        src_tokens = [torch.cat((source, source.new_tensor([EOS]))) for source in src_tokens]
        src_lengths = list(map(len, src_tokens))
    return build(task, src_tokens, src_lengths, *rest)
