"""Runs the CUDA tests, then the GPU benchmark, and prints its tables."""

import math
import subprocess
import sys
from argparse import ArgumentParser
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

from benchmarks import decoding, gpu_decoding, harness, layer, training
from fairseq_moe import MoEConfig, MoELayer

PARTS = "tests", "layer", "training", "decoding"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PEERS = ("deepspeed", "mixture-of-experts")
KERNELS = "auto", "triton", "torch"
# Each shape recurs before the timing begins: stock attention makes a plan for each new one.
UPDATES = [
    training.Case("base", experts, 25, 32000, tokens, "fp16", 16, batches=6, untimed=12)
    for experts, tokens in ((8, 8192), (8, 32768), (64, 16384))
]
HUGGING_FACE = "transformers grouped_mm"


class GroupedMMExperts(MoELayer):
    """Our router and weights, run by Hugging Face's `grouped_mm` experts."""

    has_bias = True
    has_gate = is_transposed = has_post_expert_norm = _is_expert_parallel = False

    def forward(self, x: Tensor) -> Tensor:
        self.num_experts, self.act_fn = self.config.expert_count, torch.relu
        fc1, fc2 = self.experts.fc1, self.experts.fc2
        vars(self).update(
            up_proj=fc1.weight, up_proj_bias=fc1.bias, down_proj=fc2.weight, down_proj_bias=fc2.bias
        )
        routing = self.router(tokens := x.flatten(0, 1))
        run = import_module("transformers.integrations.moe").grouped_mm_experts_forward
        return run(self, tokens, routing.choices, routing.weights.to(x.dtype)).view_as(x)


def _layer_speed(name: str, size: str, experts: int, precision: str, device: str) -> float:
    """Tokens a second, forward and backward; 0 for a peer that does not run."""
    _, width, hidden, _ = harness.SIZES[size]
    module: nn.Module
    if name in PEERS:
        module = import_module("benchmarks.peers").PEERS[name](width, hidden, experts)
    elif name == HUGGING_FACE:
        module = GroupedMMExperts(width, hidden, MoEConfig(experts))
    else:
        module = MoELayer(width, hidden, MoEConfig(experts, kernel=name))
    module.to(device, DTYPES[precision])
    shape = (32, 256 if device == "cuda" else 4, width)
    tokens = torch.randn(shape, device=device, dtype=DTYPES[precision], requires_grad=True)
    try:
        return shape[0] * shape[1] / median(layer.seconds(module, tokens) for _ in range(15))
    except Exception:  # One peer's failure must not cost the other rows.
        if name not in (*PEERS, HUGGING_FACE):
            raise
        return 0


def _layer_rows(size: str, device: str, kernels: tuple[str, ...]) -> list[list[str]]:
    rows = []
    for experts, precision in product((8, 64), DTYPES):
        ours, peers = (
            {name: _layer_speed(name, size, experts, precision, device) for name in names}
            for names in (kernels, (HUGGING_FACE, *PEERS))
        )
        best = max(peers, key=peers.__getitem__)
        cells = (f"{speed:,.0f} ({speed / peers[best]:.2f}x)" for speed in ours.values())
        rows.append([f"{experts} experts, {precision}", f"{peers[best]:,.0f} ({best})", *cells])
    return rows


def _print_layers(size: str, device: str, kernels: tuple[str, ...]) -> None:
    harness.print_header("Layer, tokens/s", "Best peer", *kernels)
    for row in harness.in_new_process(_layer_rows, size, device, kernels):
        harness.print_row(*row)


def _print_updates(cases: list[training.Case]) -> None:
    """Of the peers, only DeepSpeed runs in fp16 at this size."""
    systems = {name: training.SYSTEMS[name] for name in ("ours", "stock dense", "deepspeed")}
    harness.print_header("Update, words/s", *systems, "vs stock dense", "vs deepspeed")
    for case in cases:
        results = training.measure(case, systems).values()
        ours, *others = (result.words_per_second if result else math.nan for result in results)
        speeds = (f"{speed:,.0f}" for speed in (ours, *others))
        harness.print_row(str(case), *speeds, *(f"{ours / other:.2f}x" for other in others))


def _rehearse() -> None:
    _print_layers("tiny", "cpu", KERNELS[:1])
    _print_updates([training.Case(tokens=64, precision="fp16", updates=1)])
    gpu_decoding.run([decoding.Case(sentences=4, words=words) for words in (500, 600)], "cpu")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--trained", type=Path, help="a folder with data-bin, moe.pt and dense.pt")
    parser.add_argument("--rehearse", action="store_true", help="only try it, tiny, on a CPU")
    args = parser.parse_args()
    if args.rehearse:
        _rehearse()
        return
    if not torch.cuda.is_available():
        sys.exit(
            "error: torch sees no GPU; run this with PYTHON set to a Python whose torch has CUDA."
        )
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu"]
    failed = "tests" in args.only and subprocess.call(tests)
    if "layer" in args.only:
        _print_layers("base", "cuda", KERNELS)
    if "training" in args.only:
        _print_updates(UPDATES)
    if "decoding" in args.only:
        gpu_decoding.run(gpu_decoding.CASES, "cuda")
    if args.trained:
        gpu_decoding.run_trained(args.trained, "cuda")
    sys.exit("error: CUDA tests failed; see above." if failed else 0)


if __name__ == "__main__":
    main()
