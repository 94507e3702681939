"""Moving tensors between the host and a device with as few waits as possible.

An ordinary copy in either direction waits until the device has done all its queued work.
"""

import torch
from torch import Tensor


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """The values of dense tensors on the CPU. Those of one device are fetched in a single copy."""
    results = list(tensors)
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        indices = [i for i, tensor in enumerate(tensors) if tensor.device == device]
        # With the widest type first, each tensor starts at a multiple of its own element size.
        indices.sort(key=lambda i: tensors[i].element_size(), reverse=True)
        parts = [_as_bytes(tensors[i]) for i in indices]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        fetched = torch.split(joined.cpu(), [len(part) for part in parts])
        for i, data in zip(indices, fetched):
            results[i] = data.view(tensors[i].dtype).view(tensors[i].shape)
    return results


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor from the CPU without waiting for the device.

    Nothing may write to `tensor` afterwards, since the copy may still be under way.
    """
    # CUDA stages pageable memory before the call returns. MPS may read it after it was freed.
    return tensor.to(device, non_blocking=device.type != "mps")


def _as_bytes(tensor: Tensor) -> Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
