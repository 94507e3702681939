"""Reading any model or optimizer: its tree, its paths, its kinds of tensors, and their hashes."""
