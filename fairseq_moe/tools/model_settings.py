"""fairseq's settings for a checkpoint that a tool reads or makes. No string in them is evaluated."""

import os
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf

from fairseq_moe.checkpoints.data_paths import named_files
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.loading import model_flags, skeleton_for
from fairseq_moe.errors import InputError
from fairseq_moe.flags.declared import FLAGS, OF_ITS_ORIGIN, Flags
from fairseq_moe.plugin import criterion
from fairseq_moe.plugin.config.containers import flat_flags
from fairseq_moe.plugin.config.families import OUR_KEYS, family_of, with_its_own_defaults
from fairseq_moe.plugin.config.task_flags import MULTILINGUAL

TASK_KEYS = (
    "source_lang", "target_lang", "max_source_positions", "max_target_positions", "truncate_source",
    "lang_pairs", "langs", "lang_tok_style", "langtoks_specs", "encoder_langtok",
    "decoder_langtok", "lang_tok_replacing_bos_eos",
    "lang_dict", "fixed_dictionary", "source_dict", "target_dict",
    "tokens_per_sample", "sample_break_mode", "add_bos_token", "output_dictionary_size",
)  # fmt: skip
LENGTH_LIMITS = {"max_source_positions": 1024, "max_target_positions": 1024}


def default_arguments(checkpoint: Checkpoint, data: Path) -> Namespace:
    """The flags of `fairseq-train`, with those of the saved task that say how its data is read."""
    task = checkpoint.settings("task")
    languages = checkpoint.card.languages
    translation = MULTILINGUAL if languages.tags else "translation"
    words = ["data", "--task", translation if checkpoint.has_encoder else "language_modeling"]
    words += ["--arch", family_of(checkpoint).name, "--criterion", criterion.NAME]
    words += ["--save-dir", os.devnull]  # So that no run in this folder is resumed.
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    vars(args).update(LENGTH_LIMITS if checkpoint.has_encoder else {}, data=str(data))
    vars(args).update((key, task[key]) for key in TASK_KEYS if task.get(key) is not None)
    vars(args).update(named_files(checkpoint, data))
    if isinstance(task.get("langtoks"), dict):
        args.langtoks = dict(task["langtoks"])
    if (tags := languages.tags) and tags.langs:
        vars(args).update(asdict(tags), lang_dict=None)
        args.langs, args.langtoks_specs = list(tags.langs), list(tags.langtoks_specs)
        args.lang_pairs = args.lang_pairs or languages.some_pairs
    elif not tags and len(languages.pairs) == 1:
        args.source_lang, args.target_lang = languages.directions[0]
    return args


def stock_flags(checkpoint: Checkpoint) -> Flags:
    """Its transformer's flags, without any about experts."""
    flags = with_its_own_defaults(checkpoint)
    keys = (family_of(checkpoint).keys - OUR_KEYS - {"_name"}) | OF_ITS_ORIGIN
    return {key: flags[key] for key in keys & flags.keys()}


def in_our_flags(checkpoint: Checkpoint) -> Flags:
    """Its own or, for a stock transformer, those of a model with no experts."""
    own = model_flags(checkpoint)
    return stock_flags(checkpoint) | {name: own[name] for name in FLAGS}


def complete_flags(checkpoint: Checkpoint, flags: Flags | None = None) -> Flags:
    """`flags` for its weights, by default its own, with every default."""
    family = family_of(checkpoint)
    args = Namespace(**flat_flags(checkpoint.settings()) if flags is None else flags)
    family.fill_defaults(args)
    complete = vars(args) | {"arch": family.name, "_name": family.name}
    if not checkpoint.has_encoder:
        return complete
    return LENGTH_LIMITS | complete | {f"{side}_embed_path": None for side in family.sides}


def require_weights_for(checkpoint: Checkpoint, flags: Flags, origin: Path) -> None:
    """It also brings the weights into the shape that our model expects."""
    skeleton_for(checkpoint, complete_flags(checkpoint, flags), origin)


def as_moe_checkpoint(source: Checkpoint, flags: Flags, origin: Path) -> Checkpoint:
    """`source`'s weights under new flags, after a check that the two fit."""
    require_weights_for(source, flags, origin)
    args = default_arguments(source, Path(source.settings("task").get("data") or "."))
    args.label_smoothing = float(source.settings("criterion").get("label_smoothing", 0))
    cfg: Any = OmegaConf.to_container(
        convert_namespace_to_omegaconf(args), resolve=True, enum_to_str=True
    )
    cfg |= {key: source.cfg.get(key) for key in ("bpe", "tokenizer")}
    cfg["model"] = Namespace(**complete_flags(source, flags))
    return Checkpoint(source.weights, cfg, source.card)


def read_moe(path: Path) -> Checkpoint:
    checkpoint = Checkpoint.read(path, widen_experts=False)
    if not checkpoint.moe_layers:
        raise InputError(
            f"{path} has no moe_transformer experts; `fairseq-moe upcycle` or `import` makes such a model."
        )
    return checkpoint
