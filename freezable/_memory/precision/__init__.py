"""`upcast_trainable`: training a half-precision model, with only what trains in float32.

To *upcast* a tensor is to convert it to float32 in place, and remember the dtype that it had. A
dtype is *narrow* if it is a floating-point type of fewer bits than float32. Read in this order:

1. `upcast`: the public call, and which tensors are float32 after each freeze and each load.
2. `casts`: converting the tensors, and which of them cannot be converted.
3. `norms`: the frozen tensors that have to be converted along with others.
4. `optimizer_state`: converting an optimizer's state to match.
5. `rounding`: going back to half precision without losing what was learned.
"""
