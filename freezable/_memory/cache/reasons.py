"""Why a call is not cached. The first sentence of each message is the cause, the rest a remedy."""

#: After this many calls that could not use a cache for an ordinary reason, the user is warned.
CALLS_BEFORE_WARNING = 100


class Bypass(Exception):
    """The call is computed as if there were no cache, for an ordinary reason such as training."""


class BypassWithWarning(Bypass):
    """The user is warned, and the next call tries again."""


class PermanentBypass(BypassWithWarning):
    """The user is warned, and no later call with such arguments tries again."""


NO_BATCH = "its first tensor argument is no batch of samples. Pass the samples as a tensor"
BAD_MASK = "its mask leaves nothing of a sample, or is no matrix. It has to be 0 for padding"
NOT_PLAIN = "it takes or gives a {}. Keep to tensors and plain values, as use_cache=False does"
OUTPUT_NOT_BATCHED = (
    "its output is not one row for each sample. Cache a part that has the batch first"
)
RAISES_FOR_A_PART = "it raises {} for a part of the batch. Cache a part that has the batch first"
MIXES_SAMPLES = (
    "it mixes the samples of a batch. Cache a part that does not, and has the batch first"
)
MODULE_READS_PADDING = "a sample gives another output without its padding. Leave out mask="
LOSS_READS_PADDING = "the loss reads its outputs at masked positions. Leave out mask="
WEIGHTS_ON_META = "its weights are on the meta device. Load them before the first call"
DRAWS_RANDOM_NUMBERS = (
    "it draws random numbers, or another thread does. Freeze all that runs up to its output"
)
WRITES_IN_PLACE = "it changes its arguments, or a tensor that it did not make. Avoid work in place"
LEAVES_A_TENSOR_BEHIND = (
    "it leaves behind a tensor computed from its input. Return that, or pass use_cache=False"
)
CHANGES_ITSELF = "it changes its own attributes. Keep counters and results in the caller"
HAS_A_HOOK = (
    "a hit would skip the forward hook on {}. Remove it, or move it to the outermost module"
)
SHARDED_OR_OFFLOADED = "it is sharded or offloaded. Keep it whole, on a device"
LAST_LAYER_NOT_CALLED = "it does not call the last of the frozen layers. Name only layers that run"
STORE_FAILS = "SQLite reports {!r} for {}. See that it has room. Delete a damaged file"
