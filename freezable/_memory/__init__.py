"""Making what is frozen cost less memory or time.

Each of these folders is one feature, and can be read by itself:

- `precision`: `upcast_trainable` lets the frozen part of a model stay in half precision.
- `storage`: `compress_frozen` and `offload_frozen` take frozen weights off the device.
- `activations`: `trim_activations` makes frozen layers save less for the backward pass.
- `cache`: `cache_outputs` makes a frozen module compute each sample only once.

The other files serve these features and other rooms:

- `hashes` tells whether a tensor has changed.
- `transfers` moves tensors with few synchronisations.
- `marks` keeps gradient checkpointing from running frozen layers backward.
- `setup_unfreeze` tells a feature when an unfreeze is not meant for training.
"""
