import os
import re
import subprocess
import sys

import pytest

SCRIPT = """
from detection_assets.inference.devices import choose_hardware
print(choose_hardware("cpu"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there does PyTorch use GNU's OpenMP")
def test_pytorch_keeps_to_a_quota_and_its_threads_spin_briefly():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"OMP_DISPLAY_ENV": "verbose", "LOKY_MAX_CPU_COUNT": "1"}  # which joblib takes as it does a quota
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment)
    assert "1 threads" in run.stdout
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", run.stderr)) == {"3000"}
