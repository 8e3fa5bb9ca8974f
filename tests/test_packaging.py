"""An installed gptcli works away from the clone."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, prose

pytestmark = pytest.mark.slow


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wheel_built_from_git_has_the_recipes_and_the_native_engine():
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git clone")
    if subprocess.run(
        [sys.executable, "-m", "pip", "download", "--no-deps", "nanobind"], capture_output=True
    ).returncode:
        pytest.skip("the build's requirements cannot be downloaded")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{ROOT.resolve().as_uri()}")

    venv.create("env")
    python = Path("env/bin/python").absolute()
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *Path().glob("gptcli-*.whl"))
    # Borrow the dependencies. A path in a .pth file does not bring that folder's own editable installs.
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    assert str(packages.resolve()) in run(python, "-c", "import gptcli; print(gptcli.__file__)")

    Path("text.txt").write_text(prose(), encoding="utf-8")
    run("env/bin/gptcli", "train", "text.txt", "-c", "classic", "--steps", "3")
    assert json.loads(run("env/bin/gptcli", "generate", "--json"))["engine"] == "native"
