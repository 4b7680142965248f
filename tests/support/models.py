"""Builds models, criteria and batches in this process, from real command-line flags."""

import os
import shlex
from operator import itemgetter
from types import SimpleNamespace

import torch
from fairseq import checkpoint_utils, criterions, models, options
from fairseq.data import Dictionary
from fairseq.data.language_pair_dataset import collate
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.translation import TranslationConfig, TranslationTask

import fairseq_moe.plugin  # noqa: F401
from tests.support.commands import LM_ARCH, MOE, MOE_LM

PAD, EOS = 1, 2


def dictionary(words=36):
    result = Dictionary()
    for index in range(words):
        result.add_symbol(f"w{index}")
    return result


def parse(flags="", model=MOE):
    words = shlex.split(f"data --save-dir {os.devnull} {model} --dropout 0 {flags}")
    return options.parse_args_and_arch(options.get_training_parser(), words)


def build(flags="", model=MOE, seed=0, words=36):
    """`inputs` turns a batch into the arguments of the model, which may be a language model."""
    args = parse(flags, MOE_LM if LM_ARCH in flags else model)
    if args.task == "language_modeling":
        task, inputs = LanguageModelingTask(args, dictionary(words)), _target_side
    else:
        task = TranslationTask(TranslationConfig(), dictionary(words), dictionary(words))
        inputs = itemgetter("net_input")
    torch.manual_seed(seed)
    return SimpleNamespace(
        args=args,
        task=task,
        inputs=inputs,
        model=models.build_model(args, task),
        criterion=criterions.build_criterion(args, task),
    )


def _target_side(sample):
    return {"src_tokens": sample["net_input"]["prev_output_tokens"]}


def config(flags="", model=MOE):
    return convert_namespace_to_omegaconf(parse(flags, model))


def sentences(count=5, seed=0, longest=9, words=36):
    generator = torch.Generator().manual_seed(seed)

    def sentence():
        length = int(torch.randint(1, longest, (), generator=generator))
        tokens = torch.randint(4, 4 + words, (length,), generator=generator)
        return torch.cat([tokens, torch.tensor([EOS])])

    return [{"id": index, "source": sentence(), "target": sentence()} for index in range(count)]


def batch(pairs=None, left_source=True, left_target=False, width=None):
    lengths = width and {"source": width, "target": width}
    return collate(pairs or sentences(), PAD, EOS, left_source, left_target, pad_to_length=lengths)


def loss_and_gradients(built, sample, seed=0):
    built.model.zero_grad()
    torch.manual_seed(seed)
    loss, _, log = built.criterion(built.model, sample | {"net_input": built.inputs(sample)})
    loss.backward()
    named = built.model.named_parameters()
    return loss.detach(), {name: p.grad for name, p in named if p.grad is not None}, log


@torch.no_grad()
def logits_of(checkpoint, sample, task=None):
    """At the real target positions, from the model as fairseq loads it."""
    (model,), _ = checkpoint_utils.load_model_ensemble([str(checkpoint)], task=task)
    return model.eval()(**sample["net_input"])[0][sample["target"] != PAD]


def edited(source, target, edit):
    """A copy of a checkpoint file, after `edit` has changed its raw contents."""
    state = torch.load(source, weights_only=True)
    edit(state)
    torch.save(state, target)
    return target


def as_of_0_1_0(state):
    del state["task_state"]["fairseq_moe"]
    state["model"]["encoder.embed_positions._float_tensor"] = torch.zeros(1)
