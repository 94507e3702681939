"""What may be going on around a call of a module, and what torch keeps in every module."""

import torch
from torch import nn

#: The attributes of every module that say nothing about what its `forward` computes.
BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl"} - {"training", "_buffers"}
#: The method with which `DataParallel` makes a shallow copy of a module for each device.
REPLICATE = "_replicate_for_data_parallel"


def is_transformed() -> bool:
    """Whether a tracer, `torch.func`, forward-mode autograd or a dispatch mode sees each op."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )
