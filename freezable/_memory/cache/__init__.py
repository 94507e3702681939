"""Answering a frozen module's calls from what it has computed before.

- `_cache`: the public call, and its handle, which counts and warns.
- `_lookup`: finding the samples of a call, and deciding what to compute and to check.
- `_call`: one call, with the runs that identify the module, compute samples and check them.
- `_trace`: watching the operations of a run.
- `_products`: reusing the kept sample's convolutions and matrix products on the CPU.
- `_rounding`: how far two right results may differ.
- `_padding`: finding out whether anything reads the outputs at masked positions.
- `_identity`: the tensors, attributes and hooks that the cached modules have.
- `_layers`: running a module as far as its last cached layer, or without its cached layers.
- `_batches`: taking arguments and outputs apart into samples, and putting outputs together.
- `_store`: the entries, in memory or in a file.
- `_reasons`: why a call is not cached.
"""
