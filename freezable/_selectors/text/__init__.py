"""Selectors that are strings or regular expressions.

    "encoder.layers[-2:], *.bias, class:LayerNorm, optional:pooler, re:blocks[.][0-3]"

Brackets have two meanings, which is what makes this hard. In a glob they are a *set* of single
characters, as in "layer[34]". After a name they may be an *index*, as in "layers[-1]".

Read in this order:

1. `syntax`: commas and prefixes.
2. `globs`: names and wildcards.
3. `indexes`: what an index says, and which children it picks.
4. `resolve`: a path that may have both.
5. `lookalikes`: sets that were probably meant as numbers.
"""
