"""Kills real training processes with SIGKILL, and resumes them.

A file of scenarios makes a `Restarts(__file__)` and uses it like `Scenarios`. A scenario trains
nothing itself. It passes a function to `run_killed`, which calls it in forked processes:

    def train(folder):
        for step in range(load_the_latest_checkpoint(folder), 6):
            reached(step)
            ...
        return model.state_dict()

    @scenario(1, 2)
    def resumes(ranks):
        whole = run_killed(train, ranks=ranks)
        assert_equal(run_killed(train, kills=[2, 4], ranks=ranks)[0], whole[0])
"""

import datetime
import gc
import io
import multiprocessing
import os
import signal
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from support.processes import Scenarios

#: In a forked process, the step at which it is to be killed and the pipe to its parent.
_kill_at, _parent = None, None


class Restarts(Scenarios):
    """Scenarios that run in one process with no process group, which makes it safe to fork."""

    def __init__(self, file):
        super().__init__(file, ranks=1)

    def _run(self, rank, folder):
        gc.freeze()  # trainers collect garbage, which is slow with large libraries loaded
        self._run_functions(rank, folder)


def reached(step):
    """Call this on every rank as a step begins. At the step of the kill, it does not return."""
    if _parent is not None and step == _kill_at:
        _send("waiting", None)
        signal.pause()


def run_killed(train, *, kills=(), ranks=1):
    """Run `train(folder)` until each of these steps in turn, and then to its end.

    All the runs share a new folder. Returns a list of what each rank returned from the last run.
    """
    with tempfile.TemporaryDirectory() as folder:
        for step in kills:
            _run_once(train, Path(folder), step, ranks)
        return _run_once(train, Path(folder), None, ranks)


def _run_once(train, folder, kill_at, ranks):
    fork, processes, results = multiprocessing.get_context("fork"), {}, {}
    with tempfile.TemporaryDirectory() as meeting:
        try:
            for rank in range(ranks):
                ours, theirs = fork.Pipe(duplex=False)
                arguments = (train, folder, kill_at, theirs, rank, ranks, Path(meeting, "store"))
                processes[ours] = fork.Process(target=_be_rank, args=arguments)
                processes[ours].start()
                theirs.close()
            while waiting := [pipe for pipe in processes if pipe not in results]:
                ready = wait(waiting, timeout=200)
                assert ready, "A rank hangs."
                data = io.BytesIO(ready[0].recv_bytes())
                outcome, results[ready[0]] = torch.load(data, weights_only=False)
                assert outcome != "raised", results[ready[0]]
                assert kill_at is None or outcome == "waiting", f"Step {kill_at} never came."
        finally:
            for pipe, process in processes.items():
                process.kill()
                process.join()
                pipe.close()
    return [results[pipe] for pipe in processes]


def _be_rank(train, folder, kill_at, parent, rank, ranks, store):
    global _kill_at, _parent
    _kill_at, _parent = kill_at, parent
    try:
        if ranks > 1:
            # Lightning and Accelerate take the process group as it is, once these say it exists.
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), TORCHELASTIC_RUN_ID="test")
            os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            timeout = datetime.timedelta(seconds=120)
            dist.init_process_group("gloo", store.as_uri(), timeout, world_size=ranks, rank=rank)
        _send("returned", train(folder))
    except BaseException:
        _send("raised", traceback.format_exc())
    signal.pause()  # another rank may still need this one's connections


def _send(outcome, value):
    torch.save((outcome, value), data := io.BytesIO())
    _parent.send_bytes(data.getvalue())
