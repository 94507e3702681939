"""A pytest plugin with fixtures for tests that need a device other than the CPU.

Each fixture is the name of a type of device, such as "cuda":

- `accelerator` is the machine's accelerator, or else the simulated device.
- `device` runs the test twice, with "cpu" and with the accelerator.
- `simulated` is always the simulated device, where `support.device_counts` can count.

The simulated device would change the other tests of its process. So a second pytest process runs
all the tests that use it, one by one on request, and sends its reports back to the first.
"""

import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection

import pytest
import torch
from xdist.scheduler import LoadFileScheduling

from support import simulated_device
from support.models import needs_cuda

#: In the second process, this variable has the file descriptor of its pipe to the first.
PIPE = "FREEZABLE_SIMULATION_PIPE"

SIMULATED = simulated_device.NAME
ACCELERATOR = SIMULATED
if torch.accelerator.is_available():
    ACCELERATOR = torch.accelerator.current_accelerator().type


def _parameter(name):
    is_missing = name == SIMULATED and not simulated_device.is_supported()
    reason = "needs a second device, and this torch is too old to simulate one"
    return pytest.param(name, marks=pytest.mark.skipif(is_missing, reason=reason))


@pytest.fixture(params=[_parameter(ACCELERATOR)])
def accelerator(request):
    return request.param


@pytest.fixture(params=["cpu", _parameter(ACCELERATOR)])
def device(request):
    return request.param


@pytest.fixture(params=[_parameter(SIMULATED)])
def simulated(request):
    return request.param


def _is_simulated(nodeid):
    """Whether "sim" is among the test's parameters, as in `test_a[sim-True]`."""
    return re.search(rf"[\[-]{SIMULATED}[\]-]", nodeid) is not None


def pytest_configure(config):
    if PIPE in os.environ:
        simulated_device.install()
        config.pluginmanager.register(Server(Connection(int(os.environ.pop(PIPE)))))
    elif simulated_device.is_supported():
        config.pluginmanager.register(Client())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark what `-m accelerator` selects."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        takes_it = ACCELERATOR in (params.get("accelerator"), params.get("device"))
        if takes_it or needs_cuda.mark in item.iter_markers("skipif"):
            item.add_marker("accelerator")


class Scheduling(LoadFileScheduling):
    """xdist's `loadfile`, but one worker gets all simulated tests, and starts the one process."""

    def _split_scope(self, nodeid):
        if _is_simulated(nodeid):
            return SIMULATED
        return super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    if config.getoption("dist") == "loadfile":
        return Scheduling(config, log)
    return None


class Server:
    """The second process: it runs each test that it is asked for, until it is sent None."""

    def __init__(self, pipe):
        self.pipe = pipe
        self.reports = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        serialize = session.config.hook.pytest_report_to_serializable
        while True:
            try:
                nodeid = self.pipe.recv()
            except EOFError:  # the first process was killed
                return True
            if nodeid is None:
                return True
            self.reports = []
            session.config.hook.pytest_runtest_protocol(item=items[nodeid], nextitem=None)
            self.pipe.send([serialize(config=session.config, report=r) for r in self.reports])

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)


class Client:
    """The first process: it starts the second when a test needs it, and again after a crash."""

    def __init__(self):
        self.process = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not _is_simulated(item.nodeid):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = self._run(item)
        # The previous test kept the fixtures that it shares with this one. The next may not.
        item.session._setupstate.teardown_exact(nextitem)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self):
        if self.process is not None:
            self._stop()

    def _run(self, item):
        if self.process is None:
            self._start(item.session)
        try:
            self.pipe.send(item.nodeid)
            answers = self.pipe.recv()
        except (EOFError, ConnectionError):
            message = f"The process of the simulated device ended:\n{self._stop()}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")]
        restore = item.config.hook.pytest_report_from_serializable
        return [restore(config=item.config, data=answer) for answer in answers]

    def _start(self, session):
        files = {str(item.path) for item in session.items if _is_simulated(item.nodeid)}
        # Not `-m pytest`, which would put the checkout before an installed wheel on the path.
        command = [sys.executable, pytest.__path__[0] + "/__main__.py"]
        command += [*sorted(files), "-m", "", "-n", "0"]
        command += ["-p", "no:cacheprovider", f"--tb={session.config.getoption('tbstyle')}"]
        command += [f"--rootdir={session.config.rootpath}"]
        self.pipe, other_end = multiprocessing.Pipe()
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115, `_stop` closes it
        with other_end:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, "CUDA_VISIBLE_DEVICES": "", PIPE: str(other_end.fileno())},
                pass_fds=[other_end.fileno()],
                stdout=self.output,
                stderr=subprocess.STDOUT,
            )

    def _stop(self):
        """End the second process, and return what it printed."""
        with self.pipe, contextlib.suppress(ConnectionError):
            self.pipe.send(None)  # closing is not enough, if a fork has a copy of the pipe
        self.process.wait()
        self.process = None
        with self.output:
            self.output.seek(0)
            return self.output.read()
