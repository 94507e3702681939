"""Runs scenarios in real gloo processes, which all the scenarios of one file share.

A file of scenarios makes a `Scenarios(__file__)`, decorates its functions with it, and calls
`main()` when it runs as a script. A test calls `check(name)` for each of its names.
"""

import datetime
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch.distributed as dist

from freezable import FreezableWarning
from support.scripts import run_file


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
            _, _, errors = run_file(self.file, folder)
            print(errors)  # pytest shows it if a scenario fails
            files = [Path(folder, f"{rank}.json") for rank in range(self.ranks)]
            return [json.loads(file.read_text()) if file.exists() else {} for file in files]

    def main(self):
        """The ranks are forked, so that they share the time that the imports take."""
        fork, folder = multiprocessing.get_context("fork"), Path(sys.argv[1])
        ranks = [fork.Process(target=self._run, args=(r, folder)) for r in range(self.ranks)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()

    def _run(self, rank, folder):
        if "WORLD_SIZE" in os.environ:  # set for the libraries that read their rank from here
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store, timeout, world_size=self.ranks, rank=rank)
        self._run_functions(rank, folder)
        dist.barrier()
        dist.destroy_process_group()

    def _run_functions(self, rank, folder):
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
