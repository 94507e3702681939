"""transformers. Each file serves one feature, and can be read by itself.

- `eval_mode`: how to freeze the classes in which eval mode does more than stop noise.
- `backward`: `trim_backward`.
- `files`, then `layouts`: finding saved weights, and converting them for today's modules.
- `checkpoints`: the callback's `omit=`.
- `cache`, `measure`, `order` and `upcast`: what `cache_outputs`, `measure`, `layer_decay` and
  `upcast_trainable` have to know.
"""
