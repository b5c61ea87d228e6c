"""Choosing and sharing a GPU, as far as a machine without one can show."""

import os
import subprocess
import sys
import tempfile

import pytest
import torch

from detection_assets.errors import TransientError
from detection_assets.inference.devices import choose_hardware, true_float32
from detection_assets.inference.machine_locks import first_free

IMPORTS = "import os; from detection_assets.inference.machine_locks import first_free\n"


@pytest.fixture
def shared_tmp(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr("tempfile.tempdir", folder)
        yield


def test_a_killed_holder_frees_its_lock(shared_tmp):
    script = IMPORTS + "with first_free(['a'], print): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with first_free(["a", "b"], pytest.fail) as index:
            assert index == 1
        with first_free(["a"], holder.kill):
            assert holder.wait() == -9


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two accounts")
def test_a_second_account_can_take_the_lock(shared_tmp):
    for account in (60001, 60002):
        script = IMPORTS + f"os.umask(0o077); os.setuid({account})\nwith first_free(['a'], exit) as index: print(index)"
        assert subprocess.check_output([sys.executable, "-c", script]) == b"0\n"


def pretend_gpu(monkeypatch, *, starts=True, capability=(9, 0)):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [({"starts": False}, "Update the NVIDIA driver"), ({"capability": (7, 0)}, "no kernels for the Tesla V100")],
)
def test_a_gpu_that_this_build_cannot_use_is_explained(monkeypatch, caplog, gpu, cause):
    pretend_gpu(monkeypatch, **gpu)
    assert choose_hardware("auto").device.type == "cpu"
    assert cause in caplog.text
    with pytest.raises(TransientError, match=cause):
        choose_hardware("cuda")


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((12, 0), torch.bfloat16)])
def test_a_usable_gpu_is_taken(monkeypatch, capability, dtype):
    pretend_gpu(monkeypatch, capability=capability)
    hardware = choose_hardware()
    assert (hardware.device.type, hardware.dtype) == ("cuda", dtype)


def test_tf32_is_only_suspended():
    convolutions = torch.backends.cudnn.conv
    with true_float32():
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == "tf32"
