"""`trim_activations`: frozen layers keep only what the gradient of their input needs.

Forward hooks (`_trim`) walk the autograd nodes that a module has just made (`_walk`). For each
tensor that a node saved, a table (`_rules`) says what can stand in for it: something smaller
(`_stand_ins`) once nothing else holds it (`_waiting`), or a weight to cast again (`_casts`).
"""

from ._trim import trim_activations

__all__ = ["trim_activations"]
