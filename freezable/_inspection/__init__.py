"""Looking at a model, and at one training step, without changing either.

Each folder is one public function, and can be read by itself:

- `summary`: a table of what trains, what is frozen and why.
- `verify`: checks one real training step for mistakes that raise no error.
- `measure`: counts the memory and the arithmetic of one training step.
"""
