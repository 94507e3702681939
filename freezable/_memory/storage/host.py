"""Where exact values lie while they are off the device: in host memory, or in a mapped file.

Each weight has a file of its own, which has no name. So nobody else can open it, and the system
frees it with the last tensor that lies in it, even if the process is killed.
"""

import ctypes
import functools
import mmap
import os
import sys
import tempfile
from typing import IO, Any

import torch
from torch import Tensor

from ..._torch.private.autograd import is_fake
from ..._torch.private.subclasses import unobserved

_CHUNK = 1 << 22  # elements; the most that passes through host memory on its way to a file
_MADV_PAGEOUT = 21  # since Linux 5.4


class HostCopy:
    """A copy of a flat tensor, in host memory or in a mapped file.

    It is a file if `folder` is given, or if the tensor is on a CPU. `pin` asks for pinned memory,
    and has no effect on a file.
    """

    def __init__(self, flat: Tensor, folder: str | None, *, pin: bool) -> None:
        self._address: int | None = None
        with unobserved():  # this is no memory that a step allocates on its device
            if is_fake(flat):  # it has no values to pin or to write
                self.values = flat.to("cpu", copy=True)
            elif folder is None and not flat.is_cpu:
                empty = torch.empty(len(flat), dtype=flat.dtype, device="cpu", pin_memory=pin)
                self.values = empty.copy_(flat)
            else:
                self.values = _in_file(flat, folder)
                self._address = self.values.data_ptr()
                # A user's `share_memory_()` would move the tensor and unmap that address. So keep
                # the mapped tensor to ourselves, and hand out another over the same memory.
                self._mapping = _bytes_of(self.values)
                self.values = torch.frombuffer(self._mapping, dtype=flat.dtype)

    def drop_pages(self) -> None:
        """Take what was read out of the process's memory. The system's file cache may keep it."""
        if self._address is not None and os.name == "posix":
            # This loses nothing only because the mapping is a shared one.
            _madvise()(self._address, len(self._mapping), mmap.MADV_DONTNEED)


def _in_file(flat: Tensor, folder: str | None) -> Tensor:
    """A copy of a flat tensor in a mapped file, which has no name and goes with the copy."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            # A full disk makes `write` raise. A write through the mapping would kill the process.
            for start in range(0, len(flat), _CHUNK):
                file.write(_bytes_of(flat[start : start + _CHUNK].cpu()))
            file.flush()
            return _map(file, flat.nbytes).view(flat.dtype)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot write a frozen weight of {flat.nbytes:,} bytes to the folder "
            f"{folder or tempfile.gettempdir()!r}: {error.strerror}. It stays as it was. Make room "
            "there, or pass another folder as path=.",
        ) from error


def _map(file: IO[bytes], size: int) -> Tensor:
    """The file as a tensor of bytes, through a shared mapping that outlives `file`."""
    if os.name != "posix":
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    # torch maps it here, since before Python 3.13 `mmap` keeps a descriptor open for each file, and
    # a process may have only 1,024.
    name = f"/dev/fd/{file.fileno()}"
    return torch.from_file(name, shared=True, size=size, dtype=torch.uint8, device="cpu")


def _bytes_of(tensor: Tensor) -> Any:
    """The memory of a contiguous tensor, as a buffer that keeps it alive."""
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return array


def page_out(tensor: Tensor) -> None:
    """Ask Linux to take a mapped tensor out of memory. Its values stay as they are.

    Loaders such as `from_pretrained` map one file for all the weights, and what has been read of it
    stays resident for as long as any of them is left, if only a bias.
    """
    if sys.platform != "linux" or not tensor.is_cpu or is_fake(tensor):
        return
    if not tensor.untyped_storage().resizable():  # torch did not allocate it, so it may be mapped
        before = tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() - before, before + tensor.nbytes, _MADV_PAGEOUT)


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
