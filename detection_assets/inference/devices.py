"""Where a model runs, and in what precision."""

import ctypes
import gc
import logging
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from detection_assets.cores import usable_cores
from detection_assets.errors import TransientError
from detection_assets.inference.machine_locks import first_free

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> torch.autocast:
        # Cached casts would go stale inside a CUDA graph.
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        else:
            name = f"{self.device.type.upper()} ({platform.machine()}, {torch.get_num_threads()} threads)"
        return f"{name}, {str(self.dtype).removeprefix('torch.')}"


@contextmanager
def true_float32() -> Iterator[None]:
    """Without TF32, which keeps 10 of float32's 23 bits. cuDNN uses it unasked, and NVIDIA's images turn it on."""
    backends = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, to be faulted in again: 15% of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold = -1
        m_mmap_threshold = -3
        for option in (m_trim_threshold, m_mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def choose_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    if torch.get_num_threads() > usable_cores():  # PyTorch knows nothing of quotas
        torch.set_num_threads(usable_cores())
    if device in ("auto", "cuda") and (obstacle := _cuda_obstacle()):
        if device == "cuda":
            raise TransientError(obstacle)
        _warn_once(f"{obstacle} Until then, the CPU is used.")
        device = "cpu"
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        device = "cuda" if available["cuda"] else "cpu"  # MPS is untested, so it must be asked for
    if not available.get(device):
        raise TransientError(f"The device `{device}` was asked for, but PyTorch finds none. Use `auto` or `cpu`.")
    if precision == "auto" and device == "cuda":
        capability = torch.cuda.get_device_capability()[0]
        precision = "bfloat16" if capability >= 8 else "float16" if capability == 7 else "float32"
    elif precision == "auto":  # without native instructions, bfloat16 is several times slower
        native = device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
        precision = "bfloat16" if native else "float32"
    return Hardware(torch.device(device), getattr(torch, precision))


def _cuda_obstacle() -> str | None:
    """Why this build of PyTorch cannot use a GPU that is there."""
    if not (torch.version.cuda and torch.cuda.device_count()):  # it counts without CUDA, through the driver
        return None
    build = f"PyTorch {torch.__version__}, which is built for CUDA {torch.version.cuda},"
    if not torch.cuda.is_available():
        return f"{build} cannot start the GPU. Update the NVIDIA driver, or install a build for an older CUDA."
    oldest = min(map(int, re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))))
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < oldest:
        return f"{build} has no kernels for the {torch.cuda.get_device_name()}. Install a build for an older CUDA."
    return None


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


@contextmanager
def reserved(hardware: Hardware, devices: int = 1) -> Iterator[Hardware]:
    """Hold a GPU, as the current one, by a file lock that the system frees if the process dies.

    `devices` is how many the whole job needs.
    """
    if hardware.device.type != "cuda":
        yield hardware
        return
    if devices > torch.cuda.device_count():
        raise TransientError(f"`devices` is {devices}, but PyTorch finds {torch.cuda.device_count()} GPUs.")
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    with (
        first_free(uuids, lambda: logger.info("Waiting for a GPU that no other step holds")) as index,
        torch.cuda.device(index),
    ):
        try:
            yield Hardware(torch.device("cuda", index), hardware.dtype)
        finally:  # or this process would keep the memory from the lock's next holder
            gc.collect()
            torch.cuda.empty_cache()
