"""How far two right results may differ, which depends on the precision that a run computed in."""

import re

import torch

from .trace import Trace

#: The names of the operators that follow cuDNN's TF32 setting, and that of matrix products.
_CUDNN = re.compile(r"convolution|rnn|lstm")
_PRODUCT = re.compile(r"convolution|rnn|lstm|mm|mv|matmul|linear|attention")


def epsilon_of(trace: Trace, *, on_accelerator: bool) -> float:
    """The machine epsilon of the coarsest arithmetic in a run."""
    dtypes = {torch.float64, *trace.dtypes}
    if on_accelerator and torch.float32 in dtypes and _may_use_tf32(trace):
        dtypes.add(torch.float16)  # which has as many digits as TF32
    coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    # float8 is widened before any sum, so no arithmetic is coarser than bfloat16.
    return min(coarsest, torch.finfo(torch.bfloat16).eps)


def cpu_settings() -> list[object]:
    """The switches that change what a product or a convolution gives on the CPU."""
    mkldnn = torch.backends.mkldnn
    if _has_precision_per_operator():
        precisions = [getattr(mkldnn, name).fp32_precision for name in ("matmul", "conv")]
    else:
        precisions = [torch.get_float32_matmul_precision()]
    return [mkldnn.enabled, *precisions]


def _may_use_tf32(trace: Trace) -> bool:
    """Whether a run may have used TF32. By default cuDNN does, and matrix products do not."""
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
    if _has_precision_per_operator():
        in_products = matmul.fp32_precision == "tf32"
        in_cudnn = any(getattr(cudnn, name).fp32_precision == "tf32" for name in ("conv", "rnn"))
    else:
        in_products = matmul.allow_tf32
        in_cudnn = cudnn.allow_tf32
    names = " ".join({name for name, _ in trace.operations})
    return bool((in_products and _PRODUCT.search(names)) or (in_cudnn and _CUDNN.search(names)))


def _has_precision_per_operator() -> bool:
    """From torch 2.9, where reading the older flags raises once a program has set the newer."""
    return hasattr(torch.backends.cudnn, "conv")
