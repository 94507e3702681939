"""Runs scenarios in real gloo processes, which all the scenarios of one file share.

A file of scenarios makes a `Scenarios(__file__)`, decorates its functions with it, and calls
`main()` when it runs as a script. A test calls `check(name)` for each of its names.
"""

import datetime
import functools
import json
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch.distributed as dist

from freezable import FreezableWarning

ENVIRONMENT = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
}


class Scenarios:
    def __init__(self, file, ranks=2):
        self.file, self.ranks, self.functions = file, ranks, {}

    def __call__(self, *options):
        """Register a function, once for each option that it takes."""

        def register(function):
            for option in options:
                name = f"{function.__name__}[{option}]"
                self.functions[name] = functools.partial(function, option)
            if not options:
                self.functions[function.__name__] = function

        return register

    @property
    def names(self):
        return list(self.functions)

    def check(self, name):
        for result in self.results:
            assert result.get(name) == "passed", result.get(name, "A rank died or hung before it.")

    @functools.cached_property
    def results(self):
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{rank}.json") for rank in range(self.ranks)]
            processes = [
                subprocess.Popen([sys.executable, self.file, str(rank), folder], env=ENVIRONMENT)
                for rank in range(self.ranks)
            ]
            try:
                for process in processes:
                    process.wait(timeout=400)
            except subprocess.TimeoutExpired:
                for process in processes:
                    process.kill()
            return [json.loads(file.read_text()) if file.exists() else {} for file in files]

    def main(self):
        rank, folder = int(sys.argv[1]), Path(sys.argv[2])
        store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store, timeout, world_size=self.ranks, rank=rank)
        results = {}
        for name, run in self.functions.items():
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("error", FreezableWarning)
                    run()
                results[name] = "passed"
            except BaseException:
                results[name] = traceback.format_exc()
            (folder / f"{rank}.json").write_text(json.dumps(results))
        dist.barrier()
        dist.destroy_process_group()
