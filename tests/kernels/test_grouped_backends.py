"""The GPU's paths, as far as a CPU can check them."""

import os
import subprocess
import sys
from functools import cache
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import operations
from fairseq_moe import MoEConfig, MoELayer
from fairseq_moe.errors import SettingError
from fairseq_moe.kernels import grouped_backends, grouped_torch, hardware
from fairseq_moe.kernels.fusing import fusing
from fairseq_moe.search.places import Places, Shape
from fairseq_moe.search.rules import Rules
from tests.support.commands import ROOT
from tests.support.grouped import check_backend, check_layer
from tests.support.models import batch, build

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(hardware, "fuses_grouped_mm", lambda device: True)


@pytest.mark.parametrize("dispatch", ["sorted", "einsum"])
def test_grouped_mm_with_empty_groups_and_unwritten_rows(hopper, dispatch):
    torch.use_deterministic_algorithms(True)  # Unwritten memory reads as NaN.
    try:
        check_backend("grouped_mm", torch.bfloat16, "cpu", 24, 40)
        check_layer(torch.bfloat16, "cpu", dispatch=dispatch)
    finally:
        torch.use_deterministic_algorithms(False)


def test_what_grouped_mm_cannot_take_goes_to_the_loop(hopper):
    for hidden, dtype in ((12, torch.bfloat16), (16, torch.float16)):
        assert not MoELayer(8, hidden).to(dtype).experts.is_fused(torch.ones(3, 8, dtype=dtype))


@pytest.mark.parametrize("fault", ["does not compile", "disagrees"])
def test_a_faulty_kernel_is_named_once_and_plain_products_take_over(fault, monkeypatch, caplog):
    def product(*arguments):
        if fault == "does not compile":
            raise RuntimeError(f"it\n{fault}")
        return grouped_torch.product(*arguments).roll(1, 0)

    layer, tokens = MoELayer(16, 24).bfloat16(), torch.randn(30, 16).bfloat16()
    expected = layer(tokens)[0]
    faulty = ModuleType("faulty")
    faulty.product, faulty.gradients = product, grouped_torch.gradients
    monkeypatch.setitem(grouped_backends.BACKENDS, "triton", faulty)
    monkeypatch.setattr(grouped_backends, "_works", cache(grouped_backends._works.__wrapped__))
    monkeypatch.setattr(hardware, "has_triton", lambda: True)
    monkeypatch.setattr(hardware, "runs_triton", lambda device: True)
    assert all(torch.equal(layer(tokens)[0], expected) for _ in range(2))
    (line,) = caplog.messages
    assert fault in line and "\n" not in line


@needs_triton
def test_an_update_takes_no_more_operations_than_stock_dense_whatever_its_size():
    few, many = (operations.count(operations.OURS.format(n), "meta") for n in (8, 128))
    shallow = operations.count(f"{operations.OURS.format(8)} --encoder-layers 2", "meta")
    assert few == many and few[0] <= operations.count(operations.STOCK, "cpu")[0]
    assert shallow[0] < few[0] and shallow[1] == few[1]


@needs_triton
def test_a_memory_efficient_update_takes_no_operation_for_each_weight():
    flags = f"{operations.OURS.format(8)} --memory-efficient-fp16 --encoder-layers"
    assert operations.count(f"{flags} 2", "meta")[1] == operations.count(f"{flags} 4", "meta")[1]


def test_triton_is_refused_without_a_gpu():
    with pytest.raises(SettingError, match="--moe-kernel triton"):
        MoELayer(8, 8, MoEConfig(kernel="triton"))(torch.ones(1, 8))


@needs_triton
@pytest.mark.parametrize("checks", ["grouped", "twins"])
def test_triton_kernels_in_the_interpreter(checks):
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(
        [sys.executable, "-m", f"tests.support.{checks}"], cwd=ROOT, env=environment, check=True
    )


@needs_triton
@pytest.mark.parametrize(("dtype", "rows"), [("fp16", 4096), ("bf16", 5)])
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("name", ["product_kernel", "gradient_kernel"])
def test_triton_kernels_compile_within_shared_memory(name, capability, dtype, rows):
    import triton
    from triton.backends.compiler import GPUTarget

    from fairseq_moe.kernels import grouped_triton

    kernel, tiles = getattr(grouped_triton, name), grouped_triton.tiling(rows, 2)
    options = {key: tiles.pop(key) for key in ("num_warps", "num_stages")}
    known = tiles | {"GATHER": True, "BIAS": True, "GROUPS": 128, "inner_stride": 1}
    constants = {key: known[key] for key in kernel.arg_names if key in known}
    types = dict.fromkeys(
        ("x", "weight", "bias", "out", "grad", "grad_weight", "grad_bias"), f"*{dtype}"
    )
    types |= {"index": "*i64", "ends": "*i32"} | dict.fromkeys(constants, "constexpr")
    signature = {key: types.get(key, "i32") for key in kernel.arg_names}
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, key in enumerate(signature) if key not in constants
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert 0 < compiled.metadata.shared <= SHARED_MEMORY[capability]
    assert "mma" in compiled.asm["ptx"]


class OneDevice(TorchDispatchMode):
    """Fails on a CPU tensor among the operands, and stands in for the search for real tokens."""

    searches = 0

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        tensors = [
            leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.dim()
        ]
        assert len({tensor.device for tensor in tensors}) <= 1, function
        if function is torch.ops.aten.nonzero.default:
            self.searches += 1
            return args[0].new_empty(len(args[0]) - 3, 1, dtype=torch.int64)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-router cosine --moe-balance-loss load_importance --moe-z-loss-wt 0.1",
        "--moe-consistency-wt 1",
        "--moe-router hash --moe-capacity-factor 1 --moe-shared-experts 1",
        "--moe-router balanced --moe-eom 0.1 --moe-cmr --cmr-gate-loss-wt 1",
        "--moe-router sigmoid --report-accuracy --moe-expert-groups 2 --activation-fn swiglu",
        "--moe-route-by sentence --moe-bias-update-rate 0.1 --moe-balance-scope update",
    ],
)
def test_the_model_trains_on_the_meta_device_with_no_sync_in_a_layer(hopper, flags):
    """Meta tensors have no values, so any read by the host raises."""
    built = build(f"--moe-freq 1 --dropout 0.1 --attention-dropout 0.1 {flags}")
    built.model.to("meta", torch.bfloat16)
    sample = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), batch())
    sample["ntokens"] = sample["target"].numel() - 3  # As many as `OneDevice` finds.
    with OneDevice() as mode:
        loss, _, log = built.criterion(built.model, sample)
        loss.backward()
    # For the padding of each side, however many layers it has.
    assert mode.searches == (0 if built.model.config.moe.skips_padding else 2)
    assert all(parameter.grad.is_meta for parameter in built.model.parameters())
    assert all(value.is_meta for value in log.values() if torch.is_tensor(value))


def test_a_decoding_step_stays_on_one_device_and_reads_nothing_back(hopper):
    model = build().model.eval().to("meta", torch.bfloat16)
    places = Places([model], Rules(beam=2, pad=1, unk=3, eos=2), Shape(5, 16, 16))
    with OneDevice() as mode, torch.no_grad():
        places.step()
        places.step()
    assert all(tensor.is_meta for tensor in places.contents.tensors())
    assert mode.searches == 0


@needs_triton
@pytest.mark.parametrize(
    ("capability", "dtype", "words"), [(80, torch.float32, 701), (90, torch.bfloat16, 64_000)]
)
@torch.inference_mode()
def test_the_twins_of_a_step_compile(monkeypatch, capability, dtype, words):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
    )
    run, compiled = JITFunction.run, []

    def compile_only(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    monkeypatch.setattr(driver, "_active", gpu)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    model = build(words=words).model.eval().to("meta", dtype)
    with fusing("gpu"):
        Places([model], Rules(beam=5, pad=1, unk=3, eos=2), Shape(5, 16, 16)).step()
    assert {"attention_kernel", "route_kernel", "groups_kernel"} < {each.name for each in compiled}
    assert all(each.metadata.shared <= 64 * 1024 for each in compiled)
