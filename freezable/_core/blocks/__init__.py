"""`as_frozen`: a freeze that lasts for a `with` block.

`block` has the public function, and switches flags as a lasting freeze does. Under a compiler flags
cannot change, so `traced` swaps in detached tensors instead. `recompute` keeps a block in force for
a checkpointed layer that runs again after the block has ended.
"""
