"""Dagster Pipes between a step and the ranks that torchrun starts for it. Run as a module, this is one rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def channel(context: Any) -> Iterator[tuple[str, dict[str, str]]]:
    import dagster as dg  # here, so that the ranks do not pay for it

    with dg.open_pipes_session(context, dg.PipesEnvContextInjector(), dg.PipesTempFileMessageReader()) as session:
        yield __name__, dict(session.get_bootstrap_env_vars())


if __name__ == "__main__":
    from dagster_pipes import open_dagster_pipes

    from detection_assets.logs import console_logger
    from detection_assets.training.torchrun import run_rank

    if os.environ["RANK"] == "0":
        with open_dagster_pipes() as pipes:
            run_rank(pipes.log)
    else:
        run_rank(console_logger())
