"""Times contenders in turn, so that a noisy machine slows them all alike."""

import argparse
import statistics
import sys
import time

import torch


def take_device():
    """Remove `--device NAME` from the command line, and return that device, or else the CPU."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options, sys.argv[1:] = parser.parse_known_args()
    return options.device


def clock(device=None):
    """The time in seconds, once the device has done all that it was given."""
    if device is not None and device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def medians(contenders, rounds, lead_in=False, device=None):
    """The median seconds of each function in a dict, after one round of warm-up.

    With `lead_in`, an untimed call comes before each timed one, so that a contender finds the
    allocator as it would in a loop of its own.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            if lead_in:
                run()
            start = clock(device)
            run()
            times[name].append(clock(device) - start)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def compare(title, baseline, ours, rounds, device=None):
    result = medians({"baseline": baseline, "ours": ours}, rounds, device=device)
    before, after = result["baseline"], result["ours"]
    print(f"{title:<58}{before / after:6.2f}x  ({before * 1e3:.3f} ms -> {after * 1e3:.3f} ms)")
