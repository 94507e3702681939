"""A second device, "sim", for machines that have no accelerator.

It is a backend for torch's `PrivateUse1` key, written in Python. Its tensors are plain tensors
whose memory is the host's, and each operator runs the CPU's kernel on that memory. As on CUDA,
mixing devices raises, the backward pass runs on another thread, and autocast has its own switch.
It shows nothing about streams, cuDNN, CUDA graphs, NCCL, rounding or time. It has no sparse
tensors, no compiler, and no storages that can be resized.

`install()` cannot be undone, and makes every library take "sim" for the machine's accelerator.
So tests do not call it: they take a fixture of `support.devices`.
"""

import contextlib
import functools
import warnings
import weakref

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from support.device_counts import meter

NAME = "sim"
aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKey.CPU

#: The host needs a value to finish these: their result, or its shape.
READ_BACK = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
#: These accept indices that are on the host.
INDEXING = {"index", "index_put_", "_index_put_impl_"}
#: Their generic kernels hand over to operators that the CPU lacks.
NOT_GENERIC = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
#: A part of CUDA's rules for autocast.
AUTOCAST_TO_HALF = "addmm bmm conv1d conv2d conv3d linear matmul mm scaled_dot_product_attention"
AUTOCAST_TO_FLOAT = "group_norm layer_norm"

_libraries = []  # a library's kernels go when it is collected


def is_supported():
    """Backends in Python are experimental, and this one is written against torch 2.14."""
    return torch.__version__ >= "2.14"


def install():
    """Register the device. Autograd counts its devices once, so no backward pass may come first."""
    from support.simulated_guard import DeviceGuard  # an older torch cannot import it

    guard = DeviceGuard()
    backend_registration._setup_privateuseone_for_python_backend(
        NAME, DeviceModule(), device_guard=guard
    )
    torch.autograd._engine_run_backward = guard.reraising(torch.autograd._engine_run_backward)
    _register_kernels()
    _register_recurrent_cells()
    _register_autocast()
    _register_pinned_memory()
    _register_streams()
    _replace_the_allocator()


class DeviceModule:
    """`torch.sim`, the counterpart of `torch.cuda`. Random numbers are the CPU's."""

    _initialized = True

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, index):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return torch.accelerator.current_stream(device)

    def memory_allocated(self):
        return meter.live_bytes

    def max_memory_allocated(self):
        return meter.peak_bytes

    def reset_peak_memory_stats(self):
        meter.peak_bytes = meter.live_bytes

    def manual_seed_all(self, seed):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


# Memory: the same bytes, seen from either device.


def _relabel(storage, device):
    """A storage on `device` with the address of `storage`, which it keeps alive."""
    address, size = storage.data_ptr(), storage.nbytes()
    alias = torch._C._construct_storage_from_data_pointer(address, device, size)
    alias.owner = storage  # torch keeps a storage's attributes for as long as a tensor uses it
    return alias


def _storage_on_device(host_storage):
    """Hand a new storage of the host over to the device, whose memory it then counts as."""
    storage = _relabel(host_storage, torch.device(NAME, 0))
    meter.allocate(storage.nbytes())
    weakref.finalize(host_storage, meter.free, storage.nbytes())
    return storage


def _point(tensor, storage, like):
    """Make `tensor` a view of `storage`, with the geometry of `like`."""
    geometry = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(CPU_KERNEL, tensor, storage, *geometry)


def _on_device(tensor):
    result = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(result, _storage_on_device(tensor.untyped_storage()), like=tensor)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    if tensor.numel() == 0:  # perhaps an `out=`, which the kernel must be able to resize
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    result = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _point(result, _relabel(tensor.untyped_storage(), torch.device("cpu")), like=tensor)


# Operators


def _kernel(op, *args, **kwargs):
    """Every operator of the device."""
    name = op._opname
    if op.is_view or name == "set_":  # these touch no values
        return op._op_dk(CPU_KERNEL, *args, **kwargs)
    args = _wrap_numbers(op, args)
    if name == "copy_":
        _count_copy(*args, **kwargs)
    else:
        _refuse_mixed_devices(op, args, kwargs)
    if name in READ_BACK or (name in INDEXING and _indices_wait(args[1])):
        meter.wait()
    if not name.startswith(("empty", "resize")):
        meter.launch(name)
    return _run_on_host(op, args, kwargs)


def _wrap_numbers(op, args):
    """A Python kernel is given a number where the caller's was wrapped in a tensor."""
    if torch._C._should_allow_numbers_as_tensors(op._opname):
        return args
    wrapped = []
    for value, declared in zip(args, op._schema.arguments):
        if isinstance(value, int | float) and str(declared.type) == "Tensor":
            value = torch.tensor(value, device="cpu")
        wrapped.append(value)
    return wrapped


def _tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _count_copy(target, source, non_blocking=False):
    if target.is_cpu == source.is_cpu or target.numel() == 0:
        return
    meter.copy(target.nbytes, to_host=target.is_cpu)
    if not non_blocking:  # CUDA waits in either direction
        meter.wait()


def _refuse_mixed_devices(op, args, kwargs):
    """Of the host's tensors, CUDA takes only indices, and scalars that it merely reads."""
    if op._opname in INDEXING:
        args = [args[0], *args[2:]]
        needs_first = True
    else:
        needs_first = op._schema.is_mutable
    for tensor in _tensors_in(args, kwargs):
        is_scalar = tensor.dim() == 0 and not (needs_first and tensor is args[0])
        if tensor.is_cpu and not is_scalar:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} found {NAME}:0 and cpu!"
            )


def _indices_wait(indices):
    """Indices on the host are copied over, and a mask's entries are counted."""
    return any(index.is_cpu or index.dtype == torch.bool for index in _tensors_in(indices))


def _run_on_host(op, args, kwargs):
    tensors = _tensors_in(args, kwargs)
    twins = {id(tensor): _on_host(tensor) for tensor in tensors}
    if op._opname == "resize_" and torch.Size(args[1]).numel() > args[0].numel():
        twins[id(args[0])] = twins[id(args[0])].clone()  # borrowed memory cannot grow

    def to_host(value):
        if isinstance(value, torch.Tensor):
            return twins[id(value)]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return value

    args, kwargs = tree_map(to_host, (args, kwargs))
    with torch.no_grad(), torch._C._DisableAutocast():
        result = op(*args, **kwargs)

    originals = {}
    for tensor in tensors:
        twin = twins[id(tensor)]
        originals[id(twin)] = tensor
        if twin.shape != tensor.shape:
            _follow_resize(tensor, twin)

    def to_device(output):
        if id(output) in originals:  # written in place
            return originals[id(output)]
        return _on_device(output)

    return tree_map_only(torch.Tensor, to_device, result)


def _follow_resize(tensor, twin):
    storage = tensor.untyped_storage()
    if twin.untyped_storage().data_ptr() != storage.data_ptr():
        storage = _storage_on_device(twin.untyped_storage())
    _point(tensor, storage, like=twin)


def _library(namespace):
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


def _register_kernels():
    _library("_").fallback(_kernel, "PrivateUse1")

    # Torch prefers an operator's generic kernel to a fallback, and those allocate in C++.
    library = _library("aten")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or has_kernel(name, "CompositeImplicitAutograd"):
            continue
        if has_kernel(name, "CPU") or name in NOT_GENERIC:
            op = torch._library.utils.lookup_op(name)
            library.impl(name, functools.partial(_kernel, op), "PrivateUse1")

    # As with CUDA, `module.to(device)` keeps the parameters and replaces their `.data`.
    library.impl("_has_compatible_shallow_copy_type", _can_swap_data, "PrivateUse1")


def _can_swap_data(tensor, other):
    return not (tensor.is_meta or other.is_meta)


# Recurrent layers call fused cells on every device but the CPU. Autograd derives these stand-ins.


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hidden - new), new


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _register_recurrent_cells():
    library = _library("aten")
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")


# Autocast


def _autocast_kernel(op, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)

    def cast(tensor):
        if tensor.is_floating_point() and tensor.dtype != torch.float64:
            return tensor.to(dtype)
        return tensor

    with torch.autocast(NAME, enabled=False):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _register_autocast():
    _library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library = _library("aten")
    for names, dtype in [(AUTOCAST_TO_HALF, None), (AUTOCAST_TO_FLOAT, torch.float32)]:
        for name in names.split():
            kernel = functools.partial(_autocast_kernel, getattr(aten, name).default, dtype)
            library.impl(name, kernel, "AutocastPrivateUse1")


# Streams: all work is done at once, so a call that would wait for it is merely counted.


class Event(torch.Event):
    def synchronize(self):
        meter.wait()


def _register_streams():
    _library("aten").impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    torch.accelerator.synchronize = lambda device=None: meter.wait()
    torch.Event = Event


# A backend in Python cannot have an allocator (torch 2.14), so its users go through the host.


def _allocate_on_host(cpu_kernel, keys, *args, pin_memory=False, **kwargs):
    tensor = cpu_kernel.call_boxed(keys, *args, **kwargs)
    if pin_memory:
        tensor.untyped_storage().simulates_pinning = True
    return tensor


def _pin(tensor, device=None):
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "simulates_pinning")


def _register_pinned_memory():
    """Pinned memory is ordinary memory with a mark."""
    library = _library("aten")
    library.impl("_pin_memory", _pin, "CPU")
    library.impl("is_pinned", _is_pinned, "CPU")
    for name in ["aten::empty.memory_format", "aten::empty_strided"]:
        kernel = functools.partial(_allocate_on_host, torch.library.get_kernel(name, "CPU"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(name, kernel, "CPU", with_keyset=True)


def _replace_the_allocator():
    clone = torch.UntypedStorage.clone

    def clone_storage(storage):  # for `copy.deepcopy`
        if storage.device.type != NAME:
            return clone(storage)
        return _storage_on_device(clone(_relabel(storage, torch.device("cpu"))))

    def restore_storage(storage, location):  # for `torch.load`
        if location.startswith(NAME):
            return _storage_on_device(storage)
        return None

    torch.UntypedStorage.clone = clone_storage
    torch.serialization.register_package(0, lambda storage: None, restore_storage)
    torch.accelerator.empty_cache = lambda: None
