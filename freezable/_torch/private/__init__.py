"""Thin wrappers around torch's private names, so that a change in torch is mended in one place.

The exception is the dicts in which a module keeps its parts, which `_torch.tree` reads itself.
The files can be read in any order:

- `modules`: hooks, loading, and wrappers such as DDP.
- `autograd`: storages, gradient hooks, and the nodes of the graph.
- `compiler`: what `torch.compile` has to be told.
- `fsdp`: the state of FSDP1 and FSDP2.
- `steps`: running code around an optimizer's step.
- `subclasses` and `operators`: what tensor subclasses and dispatch modes need.
- `heap` and `stack`: two last resorts, which look at the running program.

Optional parts of torch are recognised by name or looked up in `sys.modules`. Importing them would
take seconds, and no instance of a class can exist before its module has been imported.
"""
