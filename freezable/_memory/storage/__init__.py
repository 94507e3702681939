"""`compress_frozen` and `offload_frozen`: frozen weights that give up their memory.

A frozen parameter becomes, in place, a tensor with no memory of its own. Its exact values lie off
the device, and each operator is handed what it needs of them. To read the code, go in this order:

- `calls`: the two functions, and their handle.
- `keeper`: when a parameter leaves the device, and when it comes back.
- `tensor`: what it is in between.
- `operators` and `views`: what each operator reads and writes of it.
- `weight`: the exact values and the small copy of one parameter, kept in step.
- `small` and `host`: how each of those two is stored.
"""
