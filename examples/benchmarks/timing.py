"""Times contenders in turn, so that a noisy machine slows them all alike."""

import statistics
import time


def medians(contenders, rounds, lead_in=False):
    """The median seconds of each function in a dict, after one round of warm-up.

    With `lead_in`, an untimed call comes before each timed one, so that a contender finds the
    allocator as it would in a loop of its own.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            if lead_in:
                run()
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def compare(title, baseline, ours, rounds):
    result = medians({"baseline": baseline, "ours": ours}, rounds)
    before, after = result["baseline"], result["ours"]
    print(f"{title:<58}{before / after:6.2f}x  ({before * 1e3:.3f} ms -> {after * 1e3:.3f} ms)")
