"""`cache_outputs`: answering a frozen module's calls from what it has computed before.

A *sample* is one index of a batch. Its output is stored as bytes, under a hash of the sample and of
the module's *identity*, which is all else that the output depends on. To learn the identity, each
call checksums the weights and runs one stored input, the *kept sample*, while a trace records its
operations. Now and then a *check* computes a few samples again in other batches, which shows
whether the module mixes the samples of a batch.

Read in this order. The first six files follow one call.

1. `cache`: the public call, and its handle, which counts and warns.
2. `call`: the arguments of one call.
3. `lookup`: deciding what to look up, to compute and to check.
4. `kept_sample`: identifying the module, and how a key is built up.
5. `runs` and `checks`: computing samples, and computing them again in other batches.
6. `nested`, `batches`, `fingerprints` and `outputs`: taking values apart into samples, telling
   samples apart, and putting outputs together again.
7. `store`: the entries, in memory or in a file.
8. `module_state` and `trace`: what the cached modules have, and what a run of them does.
9. `layers`, `padding` and `trusted`: the options `layers=`, `mask=` and `check=False`.

The rest are small. `reasons` says why a call is not cached, `hashing` makes hashes, `products`
makes the kept sample cheap on a CPU, `rounding` says how far two right results may differ, and
`random` notices random draws. `extension_points` has what other libraries can tell the cache.

Keys are hashes of the `repr` of values. So a change to a hashed value, even from a tuple to a list
or a named tuple, makes users' cache files miss.
"""
