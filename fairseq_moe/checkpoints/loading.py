"""Builds the model that a checkpoint holds, without fairseq."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fairseq_moe.checkpoints.file import OUTPUT, Checkpoint, require_same_shapes
from fairseq_moe.checkpoints.fitting import fit_to
from fairseq_moe.checkpoints.migrations import describe_ours
from fairseq_moe.checkpoints.on_disk import memory_bytes
from fairseq_moe.errors import InputError
from fairseq_moe.flags.declared import FLAGS, Flags, flattened, of_scope
from fairseq_moe.flags.typed import Vocabulary, architecture, read_config
from fairseq_moe.kernels.decoding_weights import StoredWeights
from fairseq_moe.settings import SIDES
from fairseq_moe.text.languages import MBART_TASKS, refuse_bos, task_name
from fairseq_moe.transformer.config import TransformerConfig
from fairseq_moe.transformer.inference import hold_as, linear_maps
from fairseq_moe.transformer.model import Transformer

TASKS = ("translation", "translation_multi_simple_epoch", "language_modeling", *MBART_TASKS)
MOST_BYTES = 2**34


class _WithoutDrawing(TorchFunctionMode):
    """Leaves new weights untouched, which costs neither time nor memory."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


def skeleton_for(checkpoint: Checkpoint, flags: Flags, origin: object) -> Transformer:
    """A model with unset weights. The checkpoint's are brought into the shape that it expects."""
    config = config_of(checkpoint, flags, origin)
    with _WithoutDrawing(), torch.device("cpu"):
        model = Transformer(config)
    fit_to(model, checkpoint.weights)
    name = architecture(tuple(config.stacks))
    require_same_shapes(checkpoint.weights, model.state_dict(), origin, name)
    return model


def config_of(checkpoint: Checkpoint, flags: Flags, origin: object) -> TransformerConfig:
    sides, weights = SIDES if checkpoint.has_encoder else SIDES[1:], checkpoint.weights
    if any(f"{side}.embed_tokens.weight" not in weights for side in sides):
        raise InputError(f"{origin} is neither a transformer for translation nor a language model.")
    sizes = {side: len(weights[f"{side}.embed_tokens.weight"]) for side in sides}
    refuse_bos(checkpoint.settings("task"))
    output = weights.get(OUTPUT, weights["decoder.embed_tokens.weight"])
    routed = flags.get("moe_route_by") == "language"
    tags = _language_tags(checkpoint) if routed else {}
    return read_config(flags, sides, Vocabulary(sizes | {"output": len(output)}, tags))


def _language_tags(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    tags, dictionaries = checkpoint.card.languages.tags, checkpoint.card.dictionaries
    if not (tags and tags.langs and dictionaries):
        return {}
    return {
        side: tuple(symbols.index(tags.symbol(language)) for language in tags.langs)
        for side, symbols in zip(SIDES, dictionaries, strict=True)
    }


def model_flags(checkpoint: Checkpoint) -> Flags:
    """Those of one of our models, or of a stock transformer as a model with no experts."""
    saved, task = checkpoint.settings(), checkpoint.settings("task")
    ours, name = describe_ours(saved), str(saved.get("_name") or saved.get("arch"))
    if not (ours or name.startswith(("transformer", "bart", "mbart"))):
        raise InputError(f"{checkpoint.path} holds a {name}, which only fairseq's commands run.")
    if task_name(task) not in TASKS:
        raise InputError(
            f"{checkpoint.path} is for --task {task_name(task)}, which only fairseq's commands run."
        )
    defaults = {key: declared.default for key, declared in FLAGS.items()}
    of_a_run = {key: defaults[key] for key in of_scope("run")}
    return defaults | flattened(saved) | of_a_run | ({} if ours else {"moe_freq": 0})


def load_model(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    flags: Flags | None = None,
    layers_on_disk: bool = False,
) -> Transformer:
    """Weights that need no conversion stay mapped from the file. So do all layers that lack room."""
    model = skeleton_for(checkpoint, flags or model_flags(checkpoint), checkpoint.path)
    own: dict[str, Tensor] = model.state_dict(keep_vars=True)
    in_memory = not layers_on_disk and has_room(model, device, dtype)
    left_on_disk = set() if in_memory else set(linear_maps(model))
    for key in {id(tensor): key for key, tensor in own.items()}.values():  # Tied weights once.
        (name, _, part), stored = key.rpartition("."), checkpoint.weights[key]
        module: Any = model.get_submodule(name)
        if module in left_on_disk and part == "weight" and ".layers." in name:
            hold_as(module, StoredWeights(stored))
        else:
            kind = dtype if isinstance(own[key], nn.Parameter) else own[key].dtype
            own[key].data = (stored if torch.is_tensor(stored) else stored[:]).to(device, kind)
    return model.requires_grad_(False).to(device, dtype).eval()


def has_room(model: Transformer, device: torch.device, dtype: torch.dtype) -> bool:
    """A CPU makes a second copy of the weights."""
    needed, room = model.parameter_counts()[0] * dtype.itemsize, usable_bytes(device)
    return needed < (room if device.type == "cuda" else min(MOST_BYTES, room / 2))


def usable_bytes(device: torch.device) -> float:
    """A job may have only part of the machine."""
    if device.type != "cuda":
        return memory_bytes() / 2
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 0.8 * (torch.cuda.mem_get_info(device)[0] + cached)
