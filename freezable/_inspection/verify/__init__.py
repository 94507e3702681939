"""`verify`: finding the mistakes in a training step that raise no error.

It takes a snapshot of the model before the step and another after it. Each check compares the two
snapshots, and may add hooks for what snapshots do not show. Read in this order:

1. `step`: the public function, and the list of checks.
2. `snapshot`: what is noted of the model.
3. `check`: the base classes of the checks.
4. `moved`: the checks for frozen values that change. `derived` tells which buffers may change.
5. `training`: the checks for parameters that should learn and do not.
6. `settings`: the checks for flags, modes and caches that do not act as the user meant.
"""
