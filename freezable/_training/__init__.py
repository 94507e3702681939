"""What training needs once parameters are frozen: optimizers, and several processes.

Read in this order:

1. `optim`: parameter groups, and the one way to run code around an optimizer's step.
2. `entries`: freezing a part of a tensor, which builds on that way.
3. `flat`: many parameters as one vector, which builds on it too.
4. `distributed`: making DDP and FSDP2 follow a freeze. It can be read by itself.
"""
