"""BCCD from a disk and from an S3 server on loopback, through Dagster's CLI. It needs SeaweedFS's `weed`."""

import os
import tempfile
from pathlib import Path

from benchmarks.common import materialise, measured, project, real_data, step_seconds
from detection_assets.pipeline.model import ModelPipeline
from detection_assets_tests import buckets

if __name__ == "__main__":
    proxy = buckets.Proxy()
    with buckets.seaweedfs() as port, proxy.before(port) as endpoint, tempfile.TemporaryDirectory() as scratch:
        buckets.client(port).put(str(real_data() / "bccd"), "bucket/bccd", recursive=True)
        os.environ |= buckets.environment(endpoint)
        metrics = []
        for name, path in {"disk": real_data() / "bccd", "bucket": "s3://bucket/bccd"}.items():
            data = project(Path(scratch, name), path=path, models={"m": {"image_size": 160, "epochs": 3}})
            for run in ("first", "second"):
                proxy.requests.clear()
                output = measured(*materialise("*d/m/metrics"))[2]
                assert not any(secret in output for secret in buckets.CREDENTIALS.values())
                requests = f"{len(proxy.listings)} listings, {len(proxy.downloads)} downloads"
                print(f"{name}, {run} run: `files` took {step_seconds()['files']:.1f} s, with {requests}", flush=True)
            model = ModelPipeline(data, "m")
            metrics.append(model.metrics().table())
            print(f"  version {model.current_model().version}")
        print(f"The {len(metrics[0])} metrics are {'the same' if metrics[0].equals(metrics[1]) else 'DIFFERENT'}.")
