"""The device guard of `simulated_device`. Torch 2.6 lacks its base class."""

import ctypes

import torch


class DeviceGuard(torch._C._acc.DeviceGuard):
    """Tells torch's C++ which device this is, and lets a backward pass raise.

    Torch 2.14 calls `type_` from a destructor while the exception of a hook is still pending. That
    makes any Python function fail, which there aborts the process. So the exception is put aside
    until the backward pass has returned.
    """

    __slots__ = ()  # a look-up that misses an instance's dict would fail too
    raise_if_pending = ctypes.pythonapi.PyErr_Occurred  # as ctypes does after any such call
    error = None

    def type_(self):
        try:
            self.raise_if_pending()
        except BaseException as error:
            DeviceGuard.error = error
        return torch._C._autograd.DeviceType.PrivateUse1

    def reraising(self, run_backward):
        def run(*args, **kwargs):
            try:
                return run_backward(*args, **kwargs)
            except SystemError as missing:  # the engine failed, and found no exception
                error, DeviceGuard.error = DeviceGuard.error, None
                raise error or missing from None

        return run
