"""`trim_activations`: frozen layers keep only what the gradient of their input needs.

Autograd saves a convolution's input even if the weight is frozen, and a ReLU's whole output though
one bit for each element would do. Here such saved tensors are replaced by smaller *stand-ins*. Read
in this order:

1. `trim`: the public call, whose forward hooks find the autograd nodes that a module has made.
2. `rules`: for each kind of node, what can stand in for each tensor that it has saved.
3. `stand_ins`: bits, short indices and bare shapes.
4. `casts`: the stand-in for autocast's copy of a frozen weight.
"""
