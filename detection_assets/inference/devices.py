"""Where a model runs, and in what precision."""

import ctypes
import itertools
import logging
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from detection_assets.errors import TransientError
from detection_assets.settings.models import ModelSettings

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


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, to be faulted in again: 15% of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold = -1
        m_mmap_threshold = -3
        for option in (m_trim_threshold, m_mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def choose_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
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


def cpu_power() -> int:
    """The cores that PyTorch uses. One with bfloat16 counts twice."""
    return torch.get_num_threads() * (1 if choose_hardware("cpu").dtype == torch.float32 else 2)


@contextmanager
def reserved_hardware(settings: ModelSettings) -> Iterator[Hardware]:
    """The hardware for one training. A GPU is held by a file lock, which the system frees if the process dies."""
    hardware = choose_hardware(settings.device, settings.precision)
    if hardware.device.type != "cuda":
        yield hardware
        return
    if settings.devices > torch.cuda.device_count():
        raise TransientError(f"`devices` is {settings.devices}, but PyTorch finds {torch.cuda.device_count()} GPUs.")
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    with (
        first_free(uuids, lambda: logger.info("Waiting for a GPU that no other training holds")) as index,
        torch.cuda.device(index),
    ):
        yield Hardware(torch.device("cuda", index), hardware.dtype)


@contextmanager
def first_free(names: list[str], on_wait: Callable[[], None]) -> Iterator[int]:
    """Hold the first of the named, machine-wide locks to come free, and yield its position."""
    locks = [FileLock(Path(tempfile.gettempdir(), f"detection-assets-{name}.lock"), mode=0o666) for name in names]
    for attempt in itertools.count():
        index = attempt % len(locks)
        try:
            locks[index].acquire(blocking=False)
            break
        except Timeout:
            if attempt == len(locks) - 1:
                on_wait()
            time.sleep(0.2 if attempt >= len(locks) - 1 else 0)
    try:
        yield index
    finally:
        locks[index].release()
