"""Telling whether a tensor has changed, without keeping a copy of it.

Read `digest` first: it takes any value apart into bytes, and hashes them with SHA-256 on the CPU.
`checksum` sums the same bytes on the tensor's own device, which is faster but not cryptographic.
Users' files contain both kinds of value, so neither may change.
"""
