"""Counts what an update and a decoding step send to an accelerator, whose host pays for each operation.

Ours runs on torch's meta device, where any read by the host raises. fairseq's own model reads from
the device, so it is counted on the CPU.
"""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from fairseq import options, tasks, utils
from fairseq.data.language_pair_dataset import collate
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.optim import FP16Optimizer, MemoryEfficientFP16Optimizer
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import harness
from fairseq_moe.kernels import hardware
from fairseq_moe.kernels.fusing import fusing
from fairseq_moe.plugin.model import is_ours
from fairseq_moe.search.places import Places, Shape
from fairseq_moe.search.rules import Rules
from fairseq_moe.text.coding import EOS, PAD, UNK

STOCK = "--arch transformer --criterion label_smoothed_cross_entropy"
OURS = "--arch moe_transformer --criterion moe_label_smoothed_cross_entropy --moe-expert-count {}"
COMMON = """-s a -t b --share-all-embeddings --label-smoothing 0.1 --dropout 0.1 --optimizer adam
    --encoder-embed-dim 64 --encoder-ffn-embed-dim 128 --encoder-attention-heads 2
    --decoder-attention-heads 2 --fp16 --lr 0.001"""
WORDS = 2000
BOOKKEEPING = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach", "scalar_tensor")


class Counter(TorchDispatchMode):
    """Of the operations that compute something on one kind of device."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.total = device, 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        elsewhere = isinstance(result, Tensor) and result.device.type != self.device
        self.total += not (
            function.is_view or elsewhere or function.__name__.startswith(BOOKKEEPING)
        )
        return result


class _OneLaunchEachWay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs[1:])
        return -inputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return -grad, *map(torch.empty_like, ctx.saved_tensors)


@contextmanager
def _kernels_of_a_gpu() -> Iterator[None]:
    """Its attention and its dropout are fused."""

    def attention(*inputs: Any, **_: Any) -> Tensor:
        return _OneLaunchEachWay.apply(*inputs[:3])

    def dropout(x: Tensor, p: float, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if training and p else x

    with patch.multiple(F, scaled_dot_product_attention=attention, dropout=dropout):
        yield


def _build(flags: str) -> tuple[Namespace, Any, Any, Any]:
    """The arguments, their config, the task and the model."""
    with TemporaryDirectory() as folder:
        for language in "ab":
            words = "".join(f"w{index} 1\n" for index in range(WORDS))
            Path(folder, f"dict.{language}.txt").write_text(words)
        args = options.parse_args_and_arch(
            options.get_training_parser(), [folder, *f"{flags} {COMMON}".split()]
        )
        cfg = convert_namespace_to_omegaconf(args)
        task = tasks.setup_task(cfg.task)
    return args, cfg, task, task.build_model(cfg.model)


def count(flags: str, device: str, dtype: torch.dtype = torch.float16) -> tuple[int, int]:
    """The operations of a padded batch's forward and backward pass, and of the rest of an update."""
    args, cfg, task, model = _build(flags)
    criterion = task.build_criterion(cfg.criterion)
    lines = [F.pad(torch.randint(4, WORDS, (10 + n % 15,)), (0, 1), value=2) for n in range(160)]
    sample = collate([{"id": n, "source": lines[n], "target": lines[-n]} for n in range(160)], 1, 2)
    if device == "meta":
        model, sample = (
            model.to(device, dtype),
            utils.apply_to_sample(lambda t: t.to(device), sample),
        )
    cfg.common.fp16_no_flatten_grads = is_ours(model)  # As the trainer has it.
    with patch("torch.cuda.current_device", return_value=None):  # It names the flat masters.
        kind = MemoryEfficientFP16Optimizer if args.memory_efficient_fp16 else FP16Optimizer
        optimizer = kind.build_optimizer(cfg, list(model.parameters()))
    optimizer.scaler = None  # Its check for an overflow is fairseq's one read of the norm.
    for _ in range(2):  # The first update fills caches.
        with _kernels_of_a_gpu(), Counter(device) as passes:
            optimizer.backward(criterion(model, sample)[0])
        with Counter(device) as rest:
            optimizer.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
    return passes.total, rest.total


@torch.inference_mode()
def count_our_step(experts: int, compiled: bool = False) -> int:
    model = _build(OURS.format(experts))[-1].to("meta", torch.float16).eval()
    places = Places([model], Rules(5, PAD, UNK, EOS), Shape(64, 24, 16))
    with fusing("gpu") if compiled else nullcontext(), _kernels_of_a_gpu():
        for _ in range(2):
            with patch("triton.JITFunction.run") as launch, Counter("meta") as counter:
                places.step()
    return counter.total + launch.call_count


def count_stock_step() -> int:
    """What one more word adds to a search."""
    *_, task, model = _build(STOCK)
    tokens, totals = torch.randint(4, WORDS, (64, 16)), []
    sample = {"net_input": {"src_tokens": tokens, "src_lengths": torch.full((64,), 16)}}
    for length in (4, 5):
        generator = task.build_generator([model], Namespace(min_len=length, max_len_b=length))
        with _kernels_of_a_gpu(), Counter("cpu") as counter:
            generator.generate([model], sample)
        totals.append(counter.total)
    return totals[1] - totals[0]


def run() -> None:
    logging.getLogger("fairseq.tasks.translation").setLevel(logging.WARNING)
    harness.print_header("Operations", "Forward and backward", "Rest of the update")
    cases = {"stock dense": (STOCK, "cpu")}
    cases |= {f"ours, {experts} experts": (OURS.format(experts), "meta") for experts in (8, 128)}
    cases["ours, memory-efficient"] = f"{OURS.format(8)} --memory-efficient-fp16", "meta"
    for name, case in cases.items():
        harness.print_row(name, *map(str, count(*case)))
    with patch.object(hardware, "fuses_grouped_mm", return_value=True):
        counts = count(OURS.format(8), "meta", torch.bfloat16)
    harness.print_row("ours, bf16 on `grouped_mm`", *map(str, counts))

    harness.print_header("Operations", "A decoding step")
    harness.print_row("stock dense", str(count_stock_step()))
    for experts in (8, 128):
        harness.print_row(f"ours, {experts} experts", str(count_our_step(experts)))
    harness.print_row("ours, compiled", str(count_our_step(8, compiled=True)))
