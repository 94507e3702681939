"""`trim_activations`: frozen layers keep only what the gradient of their input needs.

Forward hooks (`_trim`) walk the autograd nodes that a module has just made. For each tensor that a
node saved, a table (`_rules`) says what can stand in for it: something smaller (`_stand_ins`), or a
weight to cast again (`_casts`).
"""
