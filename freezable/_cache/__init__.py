"""Answering a frozen module's calls from what it has computed before.

- `_cache`: the public call, and the decision between serving and computing.
- `_call`: one call of the module, and computing it under watch for side effects.
- `_checks`: computing a sample on its own, to see that the cache may be trusted.
- `_batches`: taking arguments and outputs apart into samples, and putting outputs together.
- `_identity`: a hash of all in a module that its outputs may depend on.
- `_code`: the part of that which concerns functions.
- `_store`: the entries, in memory or in a file.
- `_payoff`: telling the user when the cache saves nothing.
"""

from ._cache import cache_outputs

__all__ = ["cache_outputs"]
