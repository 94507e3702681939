"""Each of torch's elementwise optimizers, with options that give it state."""

import functools

from torch import optim

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1),
    "SGD with momentum": functools.partial(
        optim.SGD, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.1
    ),
    "Adam": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "Adam foreach": functools.partial(optim.Adam, foreach=True),
    "AdamW": optim.AdamW,
    "Adadelta": optim.Adadelta,
    "Adagrad": functools.partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adamax": optim.Adamax,
    "ASGD": functools.partial(optim.ASGD, t0=2),
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.5, centered=True),
    "Rprop": optim.Rprop,
}
