"""Completes a command's flags from the checkpoint that it starts from."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fairseq import options, tasks, utils
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.models import ARCH_MODEL_REGISTRY
from omegaconf import DictConfig, OmegaConf, open_dict

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.migrations import describe_ours
from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.plugin import criterion
from fairseq_moe.plugin.cards import data_folders
from fairseq_moe.plugin.config import task_flags
from fairseq_moe.plugin.config.containers import flat_flags, store
from fairseq_moe.plugin.config.families import Family, family_of
from fairseq_moe.plugin.config.inheritance import inherit

LAST = "checkpoint_last.pt"
LENGTHS = ("max_source_positions", "max_target_positions", "tokens_per_sample")
SAMPLES = ("add_bos_token", "output_dictionary_size", "sample_break_mode")
PEEKED = {
    "--save-dir": "checkpoints",
    "--restore-file": LAST,
    "--checkpoint-suffix": "",
    **dict.fromkeys(("--finetune-from-model", "--continue-once", "--path", "--user-dir")),
}


@around(options, "parse_args_and_arch")
def _complete_the_flags(
    parse: Function,
    parser: ArgumentParser,
    input_args: list[str] | None,
    parse_known: bool,
    suppress_defaults: bool,
    modify_parser: Function | None,
) -> Any:
    if suppress_defaults:  # fairseq then calls this again, with them.
        return parse(parser, input_args, parse_known, suppress_defaults, modify_parser)
    words = sys.argv[1:] if input_args is None else input_args
    if "--is-moe" in words:
        raise SettingError(
            "--is-moe of Meta's fork is not needed, as a checkpoint is one file; drop it."
        )
    peeked, known = _peek(words), {action.dest for action in parser._actions}
    training = "max_update" in known
    family, wants_help = _family_of_arch(peeked.arch), {"-h", "--help"} & set(words)
    if training and family and wants_help:
        # fairseq prints its help before it has looked at --arch.
        family.add_flags(parser.add_argument_group(family.name))
        CRITERION_REGISTRY[criterion.NAME].add_args(parser.add_argument_group(criterion.NAME))
    path = _start_of_training(peeked) if training else _first_model(peeked)
    if (checkpoint := _read_if_ours(path, peeked.arch if training else None)) is None:
        if training and path and not (peeked.arch or wants_help):  # fairseq's error has no text.
            raise SettingError(
                f"{path} is a stock fairseq model, so --arch is needed; give its own, or for a "
                "transformer --arch moe_transformer --moe-freq 0."
            )
        return parse(parser, input_args, parse_known, suppress_defaults, modify_parser)

    family = family or family_of(checkpoint)
    if "context_window" in known and "encoder" in family.sides:
        raise SettingError(f"{path} is no language model; score it with fairseq-validate.")
    model = inherit(family.said_flags(words), family, checkpoint, peeked) if training else {}
    defaults = model | _defaults(checkpoint, training)

    def set_defaults(parser: ArgumentParser) -> None:
        parser.set_defaults(**defaults)
        if modify_parser is not None:
            modify_parser(parser)

    parsed = parse(parser, input_args, parse_known, suppress_defaults, set_defaults)
    flags = vars(parsed[0] if parse_known else parsed)
    if training:
        flags |= model | task_flags.for_training(flags, checkpoint)
        return parsed
    if "beam" in known:
        flags |= task_flags.for_decoding(flags, checkpoint, needs_pair=True)
    if "buffer_size" in known:  # fairseq-interactive reads no data.
        flags |= task_flags.for_own_dictionaries(flags, checkpoint.card)
    elif missing := [folder for folder in data_folders(flags)[:1] if not folder.is_dir()]:
        raise InputError(f"{missing[0]} is not a data folder; check the path.")
    return parsed


@around(tasks, "setup_task")
def _complete_a_recipe(setup: Function, cfg: Any, **kwargs: Any) -> Any:
    """The first of our code that each rank of fairseq-hydra-train reaches."""
    root = cfg._get_parent() if isinstance(cfg, DictConfig) else None
    # A checkpoint's settings may be a recipe's too, but they are complete.
    if (
        root is None
        or not isinstance(model := root.get("model"), DictConfig)
        or "base_layers" in model
    ):
        return setup(cfg, **kwargs)
    path = _start_of_training(root.checkpoint)
    family = _family_of_arch(model.get("_name"))
    if family and (checkpoint := _read_if_ours(path, model._name)):
        store(model, inherit(flat_flags(model), family, checkpoint, root.checkpoint))
        flags: Any = OmegaConf.to_container(cfg, resolve=True)
        with open_dict(cfg):
            cfg.update(task_flags.for_training(flags, checkpoint))
    return setup(cfg, **kwargs)


def _peek(words: list[str]) -> Namespace:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--arch", "-a")
    parser.add_argument("--reset-optimizer", action="store_true")
    for name, default in PEEKED.items():
        parser.add_argument(name, default=default)
    peeked = parser.parse_known_args(words)[0]
    utils.import_user_module(peeked)
    return peeked


def _family_of_arch(arch: str | None) -> Family | None:
    return getattr(ARCH_MODEL_REGISTRY.get(arch), "family", None)


def _start_of_training(settings: Any) -> str | None:
    """The file that fairseq-train will load, if any."""
    # Under FSDP's --use-sharded-state, each rank's file has the same settings.
    suffixes = [f"{settings.checkpoint_suffix}{shard}.pt" for shard in ("", "-shard0")]
    resuming = settings.restore_file == LAST
    named = str(Path(settings.save_dir, LAST)) if resuming else settings.restore_file
    paths = [named.removesuffix(".pt") + suffix for suffix in suffixes] + [named] * (not resuming)
    paths += [settings.continue_once, settings.finetune_from_model] * resuming
    return next((path for path in paths if path and Path(path).is_file()), None)


def _first_model(settings: Namespace) -> str | None:
    path = settings.path and utils.split_paths(settings.path)[0]
    return path and path.replace(".pt", f"{settings.checkpoint_suffix}.pt")


def _read_if_ours(path: str | None, arch: str | None) -> Checkpoint | None:
    """With no `arch`, the checkpoint says whose run this is."""
    if not (path and Path(path).is_file()) or not (arch is None or _family_of_arch(arch)):
        return None
    checkpoint = Checkpoint.read(Path(path))
    return checkpoint if arch or describe_ours(checkpoint.settings()) else None


def _defaults(checkpoint: Checkpoint, training: bool) -> dict[str, Any]:
    """What the parser must know before it reads the other flags, and how the task reads text."""
    task, model = checkpoint.settings("task"), checkpoint.settings()
    defaults = {"task": task.get("task") or task.get("_name")}
    defaults |= {name: task.get(name) for name in SAMPLES}
    if not training:
        defaults |= {name: task.get(name) for name in LENGTHS}
    elif describe_ours(checkpoint.settings()):
        defaults["arch"] = model.get("_name") or model.get("arch")
    return {name: value for name, value in defaults.items() if value}
