"""Lets the hub and hydra use fairseq 0.12.2's multilingual task."""

from argparse import ArgumentParser, Namespace
from typing import Any

from fairseq import tasks
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from fairseq_moe.compat.patching import Function, Substitute, around
from fairseq_moe.errors import SettingError

NAME = "translation_multi_simple_epoch"


def _build_generator(
    task: Any, *args: Any, prefix_allowed_tokens_fn: Any = None, **kwargs: Any
) -> Any:
    if prefix_allowed_tokens_fn is not None:
        raise SettingError(f"{NAME} does not take prefix_allowed_tokens_fn; drop it.")
    return _stock_build_generator(task, *args, **kwargs)


# The hub always passes an argument that the task does not take.
_stock_build_generator = TranslationMultiSimpleEpochTask.build_generator
_accept_the_hub = Substitute(
    (TranslationMultiSimpleEpochTask,), "build_generator", _build_generator
)


@around(TranslationMultiSimpleEpochTask, "load_dataset")
def _load_a_split_again(load: Function, task: Any, split: str, *rest: Any, **kwargs: Any) -> Any:
    """As --valid-subset train asks. It would crash, unless the data is in shards."""
    if not task.has_sharded_data(split):
        task.datasets.pop(split, None)
    return load(task, split, *rest, **kwargs)


@around(GeneratorHubInterface, "decode")
def _strip_the_language_tag(decode: Function, hub: Any, tokens: Tensor) -> str:
    """fairseq-generate strips it, but the hub does not."""
    task = hub.task
    if isinstance(task, TranslationMultiSimpleEpochTask) and not task.args.keep_inference_langtok:
        tag = task.data_manager.get_decoder_langtok(
            task.args.target_lang, task.args.langtoks["main"][1]
        )
        tokens = tokens if tag is None else tokens[tokens != tag]
    return decode(hub, tokens)


@around(tasks, "setup_task")
def _accept_a_recipe(setup: Function, cfg: Any, **kwargs: Any) -> Any:
    """The task has no dataclass, so give it the flat flags that the command line would."""
    if not (isinstance(cfg, DictConfig) and cfg.get("_name") == NAME):
        return setup(cfg, **kwargs)
    parser = ArgumentParser()
    TranslationMultiSimpleEpochTask.add_args(parser)
    flags = vars(parser.parse_args([cfg.data])) | {
        "task": NAME,
        "_name": NAME,
        "lang_tok_after_eos": False,
    }
    given: Any = OmegaConf.to_container(cfg, resolve=True)
    if unknown := given.keys() - flags.keys():
        raise SettingError(f"{NAME} has no setting {min(unknown)}; check its spelling.")
    root = cfg._get_parent()
    return setup(Namespace(**{**root.common, **root.dataset, **flags, **given}), **kwargs)
