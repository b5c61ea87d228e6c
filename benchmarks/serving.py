"""`serve` under 20 clients, through a promotion and a rollback, beside `predict` on a folder; and a folder's memory.

It needs a project whose dataset has a champion and another version. The clients share the server's cores.
"""

import argparse
import asyncio
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.common import SCRIPTS, measured, timed
from detection_assets.commands.targets import find_target
from detection_assets.inference.predictor import Predictor

CLIENTS = 20
ROUNDS = 5
ROUND_SECONDS = 4
COMMAND = SCRIPTS / "detection-assets"


async def client(port, photos, finished, answers):
    """As little work as HTTP allows, since it is taken from the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for photo in itertools.takewhile(lambda _: not finished(), itertools.cycle(photos)):
        writer.write(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(photo), photo))
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        answers[head.split()[1].decode(), json.loads(body).get("version")] += 1
    writer.close()


def under_load(port, photos, work):
    """The answers by status and version, for as long as `work` takes."""

    async def main():
        answers = Counter()
        task = asyncio.create_task(asyncio.to_thread(work))
        await asyncio.gather(task, *(client(port, photos, task.done, answers) for _ in range(CLIENTS)))
        return answers

    return asyncio.run(main())


def switch(dataset, version):
    for arguments in (["promote", dataset, version], ["rollback", dataset]):
        measured(COMMAND, *arguments)
        time.sleep(3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("version", help="to promote, and then roll back")
    parser.add_argument("photos", type=Path)
    options = parser.parse_args()
    files = sorted(options.photos.iterdir())
    photos = [file.read_bytes() for file in files]
    for name, given in (("one image", files[0]), (f"{len(files)} images", options.photos)):
        _, megabytes, _ = measured(COMMAND, "predict", options.dataset, given, "--json")
        print(f"predict, {name}: {megabytes:.0f} MB at its peak", flush=True)
    predictor = Predictor(find_target(options.dataset).folder)
    with subprocess.Popen([COMMAND, "serve", options.dataset, "--port", "0"], stderr=subprocess.PIPE) as server:
        try:
            port = int(re.search(rb":(\d+)/predict", server.stderr.readline())[1])
            rates = []
            for _ in range(ROUNDS):
                _, seconds = timed(lambda: predictor.predict(options.photos))
                answers, served = timed(lambda: under_load(port, photos, lambda: time.sleep(ROUND_SECONDS)))
                rates.append((len(files) / seconds, answers.total() / served))
            folder_rate, served_rate = map(statistics.median, zip(*rates, strict=True))
            print(f"predict: {folder_rate:.0f} images/s; serve: {served_rate:.0f}, or {served_rate / folder_rate:.0%}")
            answers = under_load(port, photos, lambda: switch(options.dataset, options.version))
            print(f"Through a promotion and a rollback: {dict(answers)}")
        finally:
            server.terminate()
    sys.exit(any(status != "200" for status, _ in answers))
