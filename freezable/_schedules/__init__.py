"""Changing what trains as a run goes on.

A *position* is the number of an epoch or a step. A *stage* is all that trains from one position on.

Read in this order:

1. `stages`: `FreezeSchedule`, which calls `train_only` whenever a new stage begins.
2. `rotation`: `Rotation`, in which layers take turns, and which is built on a schedule.
3. `driver`: what the callbacks for other libraries' trainers do with either of those.
4. `upcast` and `restore`: the callbacks' `upcast=True`, and resuming with saved freezes.

`offloaded` refuses stages that could never train.
"""
