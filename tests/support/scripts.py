"""Running code in a new interpreter."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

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


def run_file(script, *arguments):
    """Run a script in a new process that has imported torch already, which saves seconds.

    Returns the exit code, the output and the error output.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "output"), Path(folder, "errors")
        process = context.Process(target=_as_main, args=([script, *arguments], logs, ENVIRONMENT))
        # The server has to read the number of threads as it imports torch. After a call of
        # `set_num_threads`, the threads of a forked rank race to rebuild torch's pool, and crash.
        with mock.patch.dict(os.environ, ENVIRONMENT):
            process.start()
        try:
            process.join(timeout=400)
        finally:
            if process.is_alive():
                os.killpg(process.pid, signal.SIGKILL)
        return process.exitcode, *(log.read_text() for log in logs)


def _as_main(command, logs, environment):
    os.setsid()
    for descriptor, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = [str(part) for part in command]
    sys.path.insert(0, str(Path(command[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_example(script, *arguments):
    code, output, errors = run_file(ROOT / "examples" / script, *arguments)
    assert code == 0, errors
    return output


def run_script(script):
    return run_python(
        "-c", "import contextlib, copy, gc, torch, freezable\n" + textwrap.dedent(script)
    )
