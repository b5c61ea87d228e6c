"""One training in several processes, under torchrun. Run as a module, this is one of them."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from detection_assets.cores import usable_cores
from detection_assets.errors import UserError
from detection_assets.garbage import collect_rarely
from detection_assets.logs import console_logger, forwarding
from detection_assets.store.atomic import explaining_full_disk
from detection_assets.store.stage import RankChannel
from detection_assets.training import ranks
from detection_assets.training.progress import Progress
from detection_assets.training.recipe import TrainJob, fit
from detection_assets.training.summary import TrainingSummary

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def fit_on_ranks(
    job: TrainJob, folder: Path, progress: Progress, channel: RankChannel | None = None
) -> TrainingSummary:
    """`fit`, in as many processes as its `devices`. Without a channel, they log to standard error."""
    count = job.settings.devices
    with tempfile.TemporaryDirectory() as private, channel or nullcontext((__name__, {})) as (module, variables):
        Path(private, "job").write_bytes(pickle.dumps((job, folder, progress.epochs_table)))
        # They meet through files, because PyTorch's TCP store listens on every interface.
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={private}/agent"]
        environment = {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
            "OMP_NUM_THREADS": str(max(1, min(torch.get_num_threads(), usable_cores()) // count)),
        }
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *meeting]
        command = [*torchrun, "--local-addr=127.0.0.1", f"--log-dir={private}/logs", "-m", module, private]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | environment | variables) as launcher:
            try:
                launcher.wait()
            finally:
                launcher.terminate()  # it passes that on to its ranks
        if Path(private, "error").exists():
            raise UserError(Path(private, "error").read_text("utf-8"))
        if launcher.returncode:
            raise UserError(f"Training on {count} devices failed; the cause is in the step's stderr.")
        return TrainingSummary.model_validate_json(Path(private, "summary").read_bytes())


def run_rank(log: logging.Logger) -> None:
    """Rank 0 reports to `log`, and the others are silent."""
    collect_rarely()
    private = Path(sys.argv[1])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    job, folder, epochs_table = pickle.loads((private / "job").read_bytes())  # written by `fit_on_ranks`, just now
    distributed.init_process_group(
        "gloo",
        (private / "ranks").as_uri(),
        timeout=timedelta(days=7),  # they may wait long for GPUs, and torchrun ends them all if one dies
        world_size=int(os.environ["WORLD_SIZE"]),
        rank=int(os.environ["RANK"]),
    )
    leads = ranks.number() == 0
    try:
        with forwarding(log) if leads else nullcontext(), explaining_full_disk(folder):
            summary = fit(job, folder, Progress(epochs_table if leads else None))
    except UserError as error:
        (private / "error").write_text(str(error), encoding="utf-8")
        sys.exit(1)
    if leads:
        (private / "summary").write_text(summary.model_dump_json())
    distributed.destroy_process_group()


def _end_with_parent() -> None:
    """Standard input is a pipe that closes when the step's process ends, even by SIGKILL."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    run_rank(console_logger())
