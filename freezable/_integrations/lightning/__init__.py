"""Lightning. Read `freezable/lightning.py` first, and then any of these by itself:

- `trainer`: its wrapper, its callbacks, and the length of a run.
- `evaluation`: keeping frozen modules in eval mode when Lightning restores modes after evaluating.
- `averaging`: frozen statistics, stages and `upcast=True` under weight averaging.
- `checkpoints`: the callback's `omit=`. `folders` has the local and remote folders that it uses.
- `sharded`: resuming a staged run under `ModelParallelStrategy`.

Lightning's classes are recognised by name, since `pytorch_lightning` has a copy of each.
"""
