"""What this processor is good at. Read from its features, never timed, so that runs repeat."""

from functools import cache
from importlib.util import find_spec

import torch

_CAPABILITY = torch.backends.cpu.get_cpu_capability()

ONEDNN = torch.backends.mkldnn.is_available() and _CAPABILITY in ("AVX2", "AVX512")
AVX512 = ONEDNN and _CAPABILITY == "AVX512"
_FEATURES: dict = getattr(torch.cpu, "get_capabilities", dict)()

# MKL, torch's default, leaves AVX-512 unused on AMD's processors. Only they have SSE4a.
ONEDNN_BEATS_BLAS = AVX512 and _FEATURES.get("sse4a", False)
NATIVE_BF16 = AVX512 and _FEATURES.get("avx512_bf16", False)


@cache
def fuses_grouped_mm(device: torch.device) -> bool:
    """Elsewhere `grouped_mm` is a loop that waits for the device on every call."""
    if device.type != "cuda" or not hasattr(torch.nn.functional, "grouped_mm") or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def pays_per_operation(device: torch.device) -> bool:
    """An accelerator's time goes to launching operations and to waiting for the host."""
    return device.type != "cpu"


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


def runs_triton(device: torch.device) -> bool:
    """The meta device stands in for a GPU, so that a GPU's operations can be counted."""
    return device.type in ("cuda", "meta")
