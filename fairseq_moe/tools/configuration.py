"""fairseq's settings for a checkpoint that a tool reads or makes. No string in them is evaluated."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from fairseq import models, options
from fairseq.data import Dictionary
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from omegaconf import OmegaConf

from fairseq_moe.checkpoints.file import Checkpoint, require_same_shapes
from fairseq_moe.errors import InputError
from fairseq_moe.plugin import criterion, model
from fairseq_moe.plugin.settings import OUR_KEYS, as_namespace, model_keys
from fairseq_moe.plugin.state import adapt_state
from fairseq_moe.plugin.task_settings import MULTILINGUAL

TASK_KEYS = (
    "source_lang", "target_lang", "max_source_positions", "max_target_positions", "truncate_source",
    "lang_pairs", "langs", "lang_tok_style", "langtoks_specs", "encoder_langtok",
    "decoder_langtok", "lang_tok_replacing_bos_eos",
)  # fmt: skip
PATH_KEYS = ("lang_dict", "fixed_dictionary", "source_dict", "target_dict")
LENGTH_LIMITS = {"max_source_positions": 1024, "max_target_positions": 1024}


def default_arguments(data: object, task: dict[str, Any]) -> Namespace:
    """The flags of `fairseq-train`, with those of a saved task that say how its data is read."""
    name = MULTILINGUAL if task.get("lang_pairs") else "translation"
    words = ["data", "--task", name, "--arch", model.NAME, "--criterion", criterion.NAME]
    words += ["--save-dir", os.devnull]  # So that no run in this folder is resumed.
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    vars(args).update(LENGTH_LIMITS, data=str(data))
    vars(args).update((key, task[key]) for key in TASK_KEYS if task.get(key) is not None)
    if isinstance(task.get("langtoks"), dict):
        args.langtoks = dict(task["langtoks"])
    for key in PATH_KEYS:  # The data may have moved since training.
        if saved := task.get(key):
            moved = Path(args.data, Path(saved).name)
            setattr(args, key, str(moved) if moved.exists() else saved)
    return args


def stock_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Its transformer's settings, without any about experts."""
    flat = vars(as_namespace(checkpoint.settings()))
    keys = (model_keys() - OUR_KEYS - {"_name"}) | {"moe_no_sinusoids"}
    return {key: flat[key] for key in keys & flat.keys()}


def complete_settings(settings: dict[str, Any]) -> Namespace:
    unread = {"encoder_embed_path": None, "decoder_embed_path": None}
    args = Namespace(**LENGTH_LIMITS | settings | unread)
    models.ARCH_CONFIG_REGISTRY[model.NAME](args)
    args.arch = args._name = model.NAME
    return args


def as_moe_checkpoint(source: Checkpoint, settings: dict[str, Any], origin: Path) -> Checkpoint:
    """`source`'s weights under new settings, after a check that the two fit."""
    args = complete_settings(settings)
    _require_fit(source, args, origin)
    task = source.settings("task")
    flags = default_arguments(task.get("data", "."), task)
    flags.label_smoothing = float(source.settings("criterion").get("label_smoothing", 0))
    cfg: Any = OmegaConf.to_container(
        convert_namespace_to_omegaconf(flags), resolve=True, enum_to_str=True
    )
    text_processing = {key: source.cfg.get(key) for key in ("bpe", "tokenizer")}
    return Checkpoint(source.weights, cfg | text_processing | {"model": args}, source.card)


def _require_fit(checkpoint: Checkpoint, args: Namespace, origin: Path) -> None:
    def dictionary(side: str) -> Dictionary:
        if (embeddings := checkpoint.weights.get(f"{side}.embed_tokens.weight")) is None:
            raise InputError(f"{origin} is not a transformer for translation.")
        words = Dictionary()
        words.symbols += [""] * (len(embeddings) - len(words))
        return words

    task = TranslationTask(TranslationConfig(), dictionary("encoder"), dictionary("decoder"))
    with torch.device("meta"):
        skeleton = models.build_model(Namespace(**vars(args) | {"moe_route_by": "token"}), task)
    adapt_state(skeleton, checkpoint.weights)
    require_same_shapes(checkpoint.weights, skeleton.state_dict(), origin, model.NAME)


def read_moe(path: Path) -> Checkpoint:
    checkpoint = Checkpoint.read(path)
    if not checkpoint.moe_layers:
        raise InputError(
            f"{path} has no moe_transformer experts; `fairseq-moe upcycle` or `import` makes such a model."
        )
    return checkpoint
