"""`Cost`: the figures that `measure` gives, and the table in which they print."""

_BYTES = ("B", "KiB", "MiB", "GiB", "TiB")
_FLOPS = ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP")


class Cost:
    """The bytes and the floating-point operations of a step. It prints as a table.

    >>> with freezable.measure(freezable.freeze(model, "head")) as cost:
    ...     model(torch.randn(3, 4)).sum().backward()
    >>> cost.gradients, cost.forward_flops, cost.backward_flops
    (224, 288, 288)
    >>> print(str(cost).splitlines()[-1])
    backward     288.0 FLOP, 33% through frozen layers

    Attributes:
        weights: The parameters and buffers, at the end.
        gradients: The largest total of the parameters' gradients.
        optimizer: The optimizer's state, at the end.
        activations: What the step has allocated and still holds when a backward pass starts,
            apart from the three above. Of several passes, the largest counts.
        peak: The largest total of weights, gradients, state and all that the step allocates.
        forward_flops: The operations outside backward passes.
        backward_flops: The operations in backward passes, with what checkpointing recomputes.
        uncounted: The names of operators that may multiply matrices, but for which we have no
            formula. The two counts above leave them out.
    """

    def __init__(self) -> None:
        self.weights = 0
        self.gradients = 0
        self.optimizer = 0
        self.activations = 0
        self.peak = 0
        self.forward_flops = 0
        self.backward_flops = 0
        #: The part of `backward_flops` that is spent in frozen layers. Do not rename this
        #: attribute, since a pickled `Cost` stores it by name.
        self._frozen_flops = 0
        self.uncounted: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, object]) -> None:
        self.uncounted = ()  # a cost that version 0.4 pickled lacks this
        vars(self).update(state)

    def __repr__(self) -> str:
        rows = {}
        for name in ("weights", "gradients", "optimizer", "activations", "peak"):
            rows[name] = _with_unit(getattr(self, name), _BYTES, base=1024)
        rows["forward"] = _with_unit(self.forward_flops, _FLOPS, base=1000)
        rows["backward"] = _with_unit(self.backward_flops, _FLOPS, base=1000)
        if self.backward_flops:
            share = self._frozen_flops / self.backward_flops
            rows["backward"] += f", {share:.0%} through frozen layers"
        if self.uncounted:
            rows["uncounted"] = " " + ", ".join(self.uncounted)
        return "\n".join(f"{name:<12}{text}" for name, text in rows.items())


def _with_unit(number: float, units: tuple[str, ...], *, base: int) -> str:
    """Format a number in the largest unit that it reaches, such as "   1.5 KiB" for 1536 bytes.

    Each of the `units` is `base` times the one before.
    """
    unit, *larger_units = units
    while number >= base and larger_units:
        number /= base
        unit = larger_units.pop(0)
    return f"{number:6.1f} {unit}"
