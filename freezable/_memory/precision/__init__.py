"""`upcast_trainable`: training a half-precision model, with only what trains in float32.

To *upcast* a tensor is to convert it to float32 in place, and remember the dtype that it had. A
dtype is *narrow* if it is a floating-point type of fewer bits than float32. Read in this order:

1. `upcast`: the public call, and following a model through freezes, loads and casts.
2. `choice`: which tensors are float32 after each freeze and each load.
3. `casts`: converting the tensors, and which of them cannot be converted.
4. `norms`: the frozen tensors that have to be converted along with others.
5. `optimizer_state`: converting an optimizer's state to match.
6. `rounding`: going back to half precision without losing what was learned.
"""
