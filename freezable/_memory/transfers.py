"""Moving tensors between the host and a device with as few waits as possible.

An ordinary copy in either direction waits until the device has done all its queued work.
"""

import torch
from torch import Tensor


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Bring dense tensors to the CPU, with a single copy from each device.

    The results are in the order of `tensors`. A tensor that is on the CPU is returned as it is.
    """
    results = list(tensors)
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        indices = [i for i, tensor in enumerate(tensors) if tensor.device == device]
        # In the joined bytes, each tensor must start at a multiple of its element size. Element
        # sizes are powers of two, so that holds if no narrower dtype comes before the tensor.
        widest_first = sorted(indices, key=lambda i: tensors[i].element_size(), reverse=True)
        fetched = _fetch_in_one_copy([tensors[i] for i in widest_first])
        for i, tensor in zip(widest_first, fetched):
            results[i] = tensor
    return results


def _fetch_in_one_copy(tensors: list[Tensor]) -> list[Tensor]:
    """Join the bytes of tensors on one device, copy them to the CPU, and take them apart again.

    The widest dtype must come first, since `view(dtype)` needs bytes that are aligned for `dtype`.
    """
    parts = [_as_bytes(tensor) for tensor in tensors]
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    fetched = torch.split(joined.cpu(), [len(part) for part in parts])
    return [data.view(tensor.dtype).view(tensor.shape) for tensor, data in zip(tensors, fetched)]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor from the CPU, without waiting for the device where that is safe.

    Nothing may write to `tensor` afterwards: if its memory is pinned, the device reads it later.
    """
    # The caller may free the tensor at once. CUDA copes, but MPS may then read the freed memory.
    is_safe_without_waiting = device.type != "mps"
    return tensor.to(device, non_blocking=is_safe_without_waiting)


def _as_bytes(tensor: Tensor) -> Tensor:
    """A tensor's values as a vector of bytes, on its own device."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Flatten with `as_strided`, because a view as bytes needs stride 1. `view(-1)` would not ensure
    # that for a tensor of one element, which counts as contiguous whatever its stride.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
