"""Lightning. Read `freezable/lightning.py` first, and then any of these by itself:

- `trainer`: its wrapper, its callbacks, and the length of a run.
- `evaluation`: keeping holds right when Lightning restores modes after an evaluation.
- `averaging`: frozen statistics, stages and `upcast=True` under weight averaging.
- `checkpoints`: the callback's `omit=`.
- `sharded`: resuming a staged run under `ModelParallelStrategy`.

Classes go by their names, since `pytorch_lightning` has a copy of each.
"""
