"""Runs the CUDA tests, then the GPU benchmark, and prints one table."""

import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from benchmarks import decoding, harness, layer, training
from fairseq_moe import MoEConfig, MoELayer

Row = tuple[str, dict[str, float], dict[str, float], float]
"""A name, our speeds, those that we compare with, and the ratio aimed at."""

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PEERS = ("deepspeed", "mixture-of-experts")
DENSE = "stock dense"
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


def _layer_rows(size: str, counts: list[int], device: str, kernels: list[str]) -> list[Row]:
    rows = []
    for experts in counts:
        for precision, peers, aim in (
            ("bf16", [HUGGING_FACE], 1.2),
            ("fp16", [HUGGING_FACE, *PEERS], 2),
        ):
            speeds = (
                {name: _layer_speed(name, size, experts, precision, device) for name in names}
                for names in (kernels, peers)
            )
            rows.append((f"layer, {experts} experts, {precision}, tokens/s", *speeds, aim))
    return rows


def _rows(size: str, counts: list[int], device: str, kernels: list[str]) -> Iterator[Row]:
    yield from harness.in_new_process(_layer_rows, size, counts, device, kernels)
    ours = {kernel: f"{training.OURS} --moe-kernel {kernel}" for kernel in kernels}
    ours["auto, compiled"] = f"{training.OURS} --moe-compile"
    for experts in counts:
        case = (
            training.Case(size, experts, 25, 32000, 8192, "fp16", 12)
            if device == "cuda"
            else training.Case(tokens=64, precision="fp16", updates=1)
        )
        others = {name: training.SYSTEMS[name] for name in (*PEERS, DENSE)}
        results = training.measure(case, ours | others)
        speeds = {name: result.words_per_second for name, result in results.items() if result}
        name, own = f"update, {experts} experts, fp16, words/s", {k: speeds.pop(k) for k in ours}
        yield name, own, {DENSE: speeds.pop(DENSE)}, 0.8
        yield name, own, speeds, 2

    with TemporaryDirectory() as folder:
        for split in ("train", "test"):
            harness.write_corpus(Path(folder), 32000, 25, 8192 if device == "cuda" else 4, split)
        model = decoding.random_model(Path(folder), size, training.OURS.format(8))

        def speed(**overrides: object) -> float:
            flags = f"{folder} --path {model} --fp16 --batch-size 64 --min-len 25 --max-len-b 25"
            flags += f' --model-overrides "{overrides}"'
            return decoding.generate(flags, folder)[0]

        fast = {kernel: speed(moe_kernel=kernel) for kernel in kernels}
        yield (
            "decoding, fp16, sentences/s",
            fast,
            {"fairseq's search": speed(moe_search="fairseq")},
            3,
        )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="only try the benchmark, tiny, on a CPU"
    )
    if parser.parse_args().rehearse:
        failed, plan = 0, ("tiny", [8], "cpu", ["auto"])
    elif torch.cuda.is_available():
        failed = subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu"])
        plan = "base", [8, 64], "cuda", ["auto", "triton", "torch"]
    else:
        sys.exit(
            "error: torch sees no GPU; run this with PYTHON set to a Python whose torch has CUDA."
        )

    title = f"{torch.cuda.get_device_name() if plan[2] == 'cuda' else 'CPU rehearsal'}, torch {torch.__version__}"
    harness.print_header(title, "--moe-kernel", "Ours", "Compared with", "Ratio", "Aim")
    harness.print_row(
        "CUDA tests",
        "",
        "not run" if plan[2] == "cpu" else "FAILED" if failed else "passed",
        "",
        "",
        "",
    )
    for name, ours, others, aim in _rows(*plan):
        best = max(others, key=others.__getitem__, default="no peer ran")
        for kernel, speed in ours.items():
            harness.print_row(
                name,
                kernel,
                f"{speed:,.0f}",
                f"{others.get(best, 0):,.0f} ({best})",
                f"{speed / others[best]:.2f}x" if others.get(best) else "",
                f"{aim}x",
            )
    sys.exit(failed)


if __name__ == "__main__":
    main()
