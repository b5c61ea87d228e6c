"""The README's and the tutorial's commands and Python, as they are written, in a home folder of their own."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub import constants

from detection_assets_tests.support import voc_image, voc_object, write

ROOT = Path(__file__).parents[2]
SERVERS = {r"make ui|.*detection-assets ui": 3000, r".*serve .*--port 8001": 8001, r"detection-assets serve": 8000}
PRELUDE = """
set -e -m
stop() { for job in $(jobs -p); do kill -INT -- "-$job" || true; done; wait; }
trap stop EXIT
await() { until (: < "/dev/tcp/127.0.0.1/$1") 2> /dev/null; do kill -0 $!; sleep 0.5; done; }
"""


def script_of(page):
    """A server gets a second terminal, as it were. `make test` is what runs this."""
    lines = [PRELUDE]
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "python":
            lines.append(f"python - <<'END'\n{code}END")
        elif language == "yaml":
            lines.append(f"cat > {code.split()[1]} <<'END'\n{code}END")
        for line in code.splitlines() if language == "sh" else ():
            port = next((port for pattern, port in SERVERS.items() if re.match(pattern, line)), None)
            if not line.startswith("make test"):
                lines.append(f"({line}\n) > ~/server.log 2>&1 &\nawait {port}" if port else line)
    return "\n".join(lines)


@pytest.fixture
def follow(tmp_path):
    """Run a page from a copy of the checkout. Its environments find the dependencies installed, which saves 6 GB."""
    home = tmp_path / "home"
    checkout = home / "detection-assets"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "data", "build", "*.egg-info", "__pycache__"))
    demo = checkout / "detection_assets/formats/demo.py"
    demo.write_text(demo.read_text().replace("count: int = 320", "count: int = 30"))  # so that it trains in seconds
    project = checkout / "detection.yaml"
    project.write_text(re.sub(r" *mask_rcnn: .*\n", "", project.read_text()))  # whose export takes a minute
    for venv in (home / "venv", checkout / ".venv"):
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        write(next(venv.glob("lib/*/site-packages")) / "dependencies.pth", sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("DAGSTER_", "MAKE"))}
    environment |= {"HOME": str(home), "HF_HOME": constants.HF_HOME, "PATH": f"{home}/venv/bin:{os.environ['PATH']}"}
    environment.setdefault("XDG_CONFIG_HOME", str(Path.home() / ".config"))  # pip's

    def run(page):
        output = tmp_path / "output.txt"
        with (
            output.open("w") as file,
            subprocess.Popen(
                ["bash", "-c", script_of(page)], cwd=checkout, env=environment, stdout=file, stderr=subprocess.STDOUT
            ) as shell,
        ):
            try:
                shell.wait(900)
            finally:
                with suppress(ProcessLookupError):
                    shell.send_signal(signal.SIGTERM)
        assert shell.returncode == 0, output.read_text()[-3000:]
        assert "Traceback" not in output.read_text()
        return output.read_text()

    return home, run


@pytest.mark.thorough
def test_the_readme(follow):
    home, run = follow
    for number in range(12):
        voc_image(home / "photos", f"p{number}", voc_object("nut", (9, 9, 40, 30)), size=(64, 48))
    printed = run("README.md")
    reports = re.findall(r"Report: (.*)", printed)
    assert [Path(report).parent.name for report in reports if Path(report).is_file()] == ["demo", "parts"]
    assert len(list((home / "project/drawn").iterdir())) == 12


def test_the_tutorial_and_its_small_environment(follow):
    home, run = follow
    printed = run("docs/tutorial.md")
    assert len(printed[printed.index("Wrote ") : printed.index("Report: ")].splitlines()) < 40
    first, last = re.findall(r'\{"version":"(\w+)"', printed)
    assert first == last  # the rollback has restored it
    serving = home / "tutorial/serving"
    assert sum(path.lstat().st_blocks for path in serving.rglob("*")) * 512 < 400e6
    assert not [*serving.glob("lib/*/site-packages/torch"), *serving.glob("lib/*/site-packages/dagster")]
    arguments = ["predict", "bundle", "photo.jpg", "--csv", "a.csv", "--coco", "a.json", "--draw", "a"]
    subprocess.run([serving / "bin/detection-assets", *arguments], cwd=home / "tutorial", check=True)
