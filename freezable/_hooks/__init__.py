"""Every way in which this package attaches something to a user's objects.

- `_forward`: hooks around a module's `forward`.
- `_methods`: a method that is replaced on one instance.
- `_gradients`: hooks on a parameter's gradient.
- `_global`: torch's hooks that see every module or optimizer.
- `_handle`: what a user calls to take a feature off again.
"""
