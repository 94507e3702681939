"""What following the flags costs DDP, in two gloo processes: python ddp.py [rounds]

Each figure is a step's time over that of the same step in a wrapper without our hooks.
"""

import gc
import itertools
import socket
import sys

import torch
import torch.distributed as dist
from timing import medians
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import freezable


def mlp(layers, width):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    )


def wrap(model, plain, **options):
    if not plain:
        freezable.freeze(model, [])  # only a model that a call has reached is followed
    return DistributedDataParallel(model, **options)


def stepper(wrapper, width, before=lambda: None):
    optimizer, x = torch.optim.SGD(wrapper.parameters(), lr=1e-4), torch.randn(32, width)

    def step():
        before()
        optimizer.zero_grad()
        wrapper(x).square().mean().backward()
        optimizer.step()

    return step


def report(title, plain, ours, rounds):
    times = medians({"plain": plain, "ours": ours}, rounds)
    show(title, times["plain"], times["ours"])


def show(title, before, after):
    if dist.get_rank() == 0:
        print(f"{title:<58}{after / before:6.3f}x  ({before * 1e3:.2f} ms -> {after * 1e3:.2f} ms)")


def no_change(layers, width, rounds):
    """One wrapper with its hooks off and on, since two wrappers differ by more than the hooks."""
    wrapper = wrap(freezable.freeze(mlp(layers, width), "0"), plain=False)
    hooks = [(kind, dict(kind)) for kind in (wrapper._forward_pre_hooks, wrapper._forward_hooks)]
    plain = stepper(wrapper, width, lambda: [kind.clear() for kind, _ in hooks])
    ours = stepper(wrapper, width, lambda: [kind.update(ours) for kind, ours in hooks])
    report("  a step with no change", plain, ours, 10 * rounds)

    def hooks_alone():  # their share of a step, free of its noise
        for (kind, _), extra in zip(hooks, ((), (output,))):
            for hook in kind.values():
                hook(wrapper, (), *extra)

    output = wrapper.module(torch.randn(1, width))
    times = medians({"step": ours, "hooks": hooks_alone}, rounds)
    show("  a step plus the hooks, timed apart", times["step"], times["step"] + times["hooks"])


def a_change(layers, width, rounds):
    plain, ours = (wrap(mlp(layers, width), plain) for plain in (True, False))
    flags = itertools.cycle([False, True])
    change = stepper(ours, width, lambda: ours.module[0][0].bias.requires_grad_(next(flags)))
    report("  a step after a change", stepper(plain, width), change, rounds)


def gan(layers, width, rounds):
    """Two halves in one wrapper train in turn. Plain DDP needs `find_unused_parameters` for it."""

    def player(plain, **options):
        model = nn.Sequential(mlp(layers // 2, width), mlp(layers // 2, width))
        wrapper, turns = wrap(model, plain, **options), itertools.cycle([True, False])

        def toggle():
            model[0].requires_grad_(turn := next(turns))
            model[1].requires_grad_(not turn)

        step = stepper(wrapper, width, toggle)
        return lambda: (step(), step())

    plain = player(True, find_unused_parameters=True)
    ours = player(False, find_unused_parameters=True)
    report("  a GAN that toggles, with find_unused_parameters", plain, ours, rounds)
    report("  a GAN that toggles, ours without it", plain, player(False), rounds)


def run(rank, port, rounds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank)
    for layers, width in ((100, 64), (24, 512))[:rounds]:  # one round is a smoke test
        if rank == 0:
            print(f"{2 * layers} tensors, {layers * width * (width + 1) / 1e6:.1f}M parameters")
        for measure in (no_change, a_change, gan):
            measure(layers, width, rounds)
    gc.collect()  # a wrapper that outlives its process group can abort the interpreter's exit
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(run, (port, int(sys.argv[1]) if sys.argv[1:] else 20), nprocs=2)
