"""All that this package knows of torch's insides: how to read a model, and how to attach to one.

Nothing here knows what a freeze is. Read in this order:

1. `tree`: the modules and parameters of a model, with no names. Most calls need no more.
2. `paths`: their dotted names, for selectors and messages.
3. `overrides`: replacing a method on one module.
4. `hooks`: hooks on modules, gradients and optimizers, and the `Handle` that removes them.
5. `extension_points`: how `_integrations` changes a result for another library's models.
6. `tensors`: sizes, kinds of tensors, and which of them share memory.

`private` wraps torch's private names. Look there first if a new torch breaks something.
"""
