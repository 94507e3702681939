"""Running code in a new interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]).strip(
        os.pathsep
    ),
}


def run_python(*arguments, cwd=None):
    command = [sys.executable, *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=400, env=ENVIRONMENT, cwd=cwd
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_example(script, *arguments, launcher=()):
    return run_python(*launcher, ROOT / "examples" / script, *arguments)


def run_script(script):
    return run_python(
        "-c", "import contextlib, copy, gc, torch, freezable\n" + textwrap.dedent(script)
    )
