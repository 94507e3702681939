"""How far two right results may differ, which depends on the precision that a run computed in."""

import re

import torch
from torch import Tensor

from .trace import Trace

#: The names of the operators that cuDNN may run, under its own TF32 setting.
_FOLLOWS_CUDNN_TF32 = re.compile(r"convolution|rnn|lstm")
#: The names of the operators that follow the TF32 setting for matrix products. They include cuDNN's
#: operators, which may also run without cuDNN. An LSTM, for example, then computes with `addmm`.
_FOLLOWS_MATMUL_TF32 = re.compile(rf"{_FOLLOWS_CUDNN_TF32.pattern}|mm|mv|matmul|linear|attention")

# Each limit on relative errors is a factor times the square root of the machine epsilon, which is
# the error at which half of the digits agree. In float32 the limits come to 0.017% and 0.35%.
#: The factor for the root mean square of one sample's errors.
_RMS_FACTOR = 0.5
#: The factor for the error of any single value.
_OUTLIER_FACTOR = 10


def differ_only_by_rounding(
    actual_samples: list[Tensor], expected_samples: list[Tensor], epsilon: float
) -> bool:
    """Whether each sample is close on average, and no value is far off. Integers must be equal.

    Both lists have one tensor for each sample of a batch. `epsilon` is the machine epsilon of the
    arithmetic that computed the tensors. If their own dtype is coarser, its epsilon applies.
    """
    actual = torch.cat([sample.flatten() for sample in actual_samples])
    expected = torch.cat([sample.flatten() for sample in expected_samples])
    has_inexact_dtype = actual.is_floating_point() or actual.is_complex()
    if not has_inexact_dtype or not actual.numel():
        return torch.equal(actual, expected)

    sqrt_epsilon = max(epsilon, torch.finfo(actual.dtype).eps) ** 0.5
    errors = _relative_errors(actual, expected)
    errors_by_sample = torch.split(errors, [sample.numel() for sample in actual_samples])
    if not all(_is_rms_within(one, _RMS_FACTOR * sqrt_epsilon) for one in errors_by_sample):
        return False
    return bool(errors.max() <= _OUTLIER_FACTOR * sqrt_epsilon)


def _is_rms_within(errors: Tensor, limit: float) -> bool:
    """Whether the root mean square is at most `limit`. That is true of an empty tensor."""
    # The root mean square is `norm / sqrt(count)`, rearranged so that nothing is divided by zero.
    return bool(errors.norm() <= limit * len(errors) ** 0.5)


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each difference, divided by the magnitude of the expected value plus a typical magnitude.

    Without the typical magnitude, a value that happens to be near zero would have a huge error.
    """
    widest_dtype = torch.cdouble if actual.is_complex() else torch.double
    actual = actual.to(widest_dtype)
    expected = expected.to(widest_dtype)
    magnitudes = expected.abs()
    errors = (actual - expected).abs() / (magnitudes + _typical_magnitude(magnitudes))
    # Two infinities or two NaNs would have NaN for their error.
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return errors.masked_fill(is_same, 0)


def _typical_magnitude(magnitudes: Tensor) -> float:
    """The median of the magnitudes that are finite and not zero, or 0 if there are none."""
    usable = magnitudes[(magnitudes > 0) & magnitudes.isfinite()]
    if not usable.numel():
        return 0.0
    # `torch.median` takes the lower of the two middle values. If there are only two values, the
    # lower may be near zero. Negating twice gives the upper value.
    upper_median = -torch.median(-usable)
    return float(upper_median)


def coarsest_epsilon(trace: Trace, *, on_accelerator: bool) -> float:
    """The machine epsilon of the coarsest arithmetic in a run."""
    dtypes = {torch.float64, *trace.dtypes}  # float64 stands in if the run had only integers
    if on_accelerator and torch.float32 in dtypes and _may_use_tf32(trace):
        dtypes.add(torch.float16)  # which has as many digits as TF32
    coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    # float8 is widened before any sum, so no arithmetic is coarser than bfloat16.
    return min(coarsest, torch.finfo(torch.bfloat16).eps)


def cpu_precision_settings() -> list[object]:
    """The switches that change what a matrix product or a convolution gives on the CPU.

    They go into the key of a cached result, so that it is not reused after a switch has changed.
    """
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
        matmul_may = matmul.fp32_precision == "tf32"
        cudnn_may = any(getattr(cudnn, name).fp32_precision == "tf32" for name in ("conv", "rnn"))
    else:
        matmul_may = matmul.allow_tf32
        cudnn_may = cudnn.allow_tf32
    operator_names = " ".join({name for name, _ in trace.operations})
    if matmul_may and _FOLLOWS_MATMUL_TF32.search(operator_names):
        return True
    return bool(cudnn_may and _FOLLOWS_CUDNN_TF32.search(operator_names))


def _has_precision_per_operator() -> bool:
    """Whether torch has the `fp32_precision` settings, as it does from 2.9.

    In those versions, reading an older flag such as `allow_tf32` raises an error once the program
    has set an `fp32_precision`.
    """
    return hasattr(torch.backends.cudnn, "conv")
