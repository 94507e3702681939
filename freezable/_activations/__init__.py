"""Making a backward pass cost less where layers are frozen.

With `trim_activations`, frozen layers keep only what the gradient of their input needs.
Forward hooks (`_trim`) walk the autograd nodes that a module has just made (`_walk`). For each
tensor that a node saved, a table (`_rules`) says what can stand in for it: something smaller
(`_stand_ins`) once nothing else holds it (`_waiting`), or a weight to cast again (`_casts`).

With `trim_backward` (`_backward`), those before the first thing that trains have no backward pass
at all. Reentrant checkpointing (`_reentrant`) and T5's position biases (`_biases`) need extra care.
"""

from ._backward import can_trim_backward, trim_backward
from ._trim import trim_activations
from ._walk import leaves_behind, tensors_in

__all__ = ["can_trim_backward", "leaves_behind", "tensors_in", "trim_activations", "trim_backward"]
