"""`verify`: finding the mistakes in a training step that raise no error.

It takes a snapshot of the model before the step and another after it. Each check compares the two,
and may add hooks for what they do not show. Read in this order:

1. `step`: the public function, and the list of checks.
2. `snapshot`: what is noted of the model.
3. `check`: the base classes of the checks.
4. The checks. `moved` has those for frozen values that change, and `derived` tells it which buffers
   may. `training` has those for parameters that should learn and do not. `settings` has those for
   flags, modes and caches that do not act as the user meant.
"""
