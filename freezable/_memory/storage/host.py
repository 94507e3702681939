"""Where exact values lie while they are off the device: in host memory, or in a mapped file.

Each weight has a file of its own, which has no name. So nobody else can open it, and the system
frees the file with the last tensor that lies in it, even if the process is killed.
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
from ..._torch.private.subclasses import hidden_from_dispatch_modes

_CHUNK = 1 << 22  # elements; the most that passes through host memory on its way to a file
_MADV_PAGEOUT = 21  # since Linux 5.4


class HostCopy:
    """A copy of a flat tensor, in host memory or in a mapped file.

    The copy goes to a file if `folder` is given. A CPU tensor always goes to a file, since a copy
    in host memory would save nothing. `pin` asks for pinned memory, and has no effect on a file.
    """

    def __init__(self, flat: Tensor, folder: str | None, *, pin: bool) -> None:
        #: The bytes of the mapped file, or None if the values are not in a file.
        self._mapped_bytes: ctypes.Array[ctypes.c_char] | None = None
        # Hide this copy from `measure`, whose dispatch mode would count it as device memory.
        with hidden_from_dispatch_modes():
            if is_fake(flat):  # it has no values to pin or to write
                self.values = flat.to("cpu", copy=True)
            elif folder is None and not flat.is_cpu:
                empty = torch.empty(len(flat), dtype=flat.dtype, device="cpu", pin_memory=pin)
                self.values = empty.copy_(flat)
            else:
                mapped = _copy_to_mapped_file(flat, folder)
                self._mapped_bytes = _buffer_over(mapped)  # this keeps `mapped` alive
                # Hand out a second tensor over the same memory, and keep `mapped` private. A user's
                # `share_memory_()` on `mapped` would move its data and unmap the file, and
                # `_mapped_bytes` would then point to memory that is gone.
                self.values = torch.frombuffer(self._mapped_bytes, dtype=flat.dtype)

    def free_file_pages(self) -> None:
        """Free the memory that the process uses for the pages it has read from the mapped file.

        The file keeps the values, and the system's file cache may keep them in memory for a while.
        """
        if self._mapped_bytes is not None and os.name == "posix":
            address = ctypes.addressof(self._mapped_bytes)
            # Dropping the pages loses no changes, since a shared mapping writes them to the file.
            _madvise()(address, len(self._mapped_bytes), mmap.MADV_DONTNEED)


def _copy_to_mapped_file(flat: Tensor, folder: str | None) -> Tensor:
    """Copy a flat tensor to a temporary file, and return a tensor that maps the file.

    The system deletes the file when the returned tensor is freed.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            # Fill the file before mapping it. On a full disk `write` raises an error, whereas
            # writing to mapped memory would kill the process.
            for start in range(0, len(flat), _CHUNK):
                file.write(_buffer_over(flat[start : start + _CHUNK].cpu()))
            file.flush()
            return _map_file(file, flat.nbytes).view(flat.dtype)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot write a frozen weight of {flat.nbytes:,} bytes to the folder "
            f"{folder or tempfile.gettempdir()!r}: {error.strerror}. It stays as it was. Make room "
            "there, or pass another folder as path=.",
        ) from error


def _map_file(file: IO[bytes], size: int) -> Tensor:
    """The file as a tensor of bytes, through a shared mapping that outlives `file`."""
    if os.name != "posix":  # Windows has no /dev/fd
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    # Have torch map the file. Before Python 3.13, `mmap` keeps a descriptor open for each file, and
    # a process may be limited to 1,024 descriptors.
    path = f"/dev/fd/{file.fileno()}"  # torch needs a path, and the file has no name in its folder
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")


def _buffer_over(tensor: Tensor) -> Any:
    """The memory of a contiguous tensor, as a buffer that keeps it alive."""
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return array


def page_out_if_mapped(tensor: Tensor) -> None:
    """Ask Linux to take a tensor's pages out of memory, if the tensor may lie in a mapped file.

    This is for a weight that we have just copied. Loaders such as `from_pretrained` map one file
    for all the weights. Dropping one weight would not free its pages, since the file stays mapped
    while any other tensor from it exists.

    Paging out changes no values, so it is safe even if the tensor turns out not to be mapped.
    """
    if sys.platform != "linux" or not tensor.is_cpu or is_fake(tensor):
        return
    if not tensor.untyped_storage().resizable():  # torch did not allocate it, so it may be mapped
        offset_in_page = tensor.data_ptr() % mmap.PAGESIZE
        page_start = tensor.data_ptr() - offset_in_page  # `madvise` takes only aligned addresses
        _madvise()(page_start, offset_in_page + tensor.nbytes, _MADV_PAGEOUT)


@functools.cache
def _madvise() -> Any:
    """The C library's `madvise(address, length, advice)`."""
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
