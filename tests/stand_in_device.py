"""A stand-in accelerator. It computes on the CPU, but fails where CUDA or MPS would.

    with stand_in() as accelerator:
        loss = model.to(accelerator.device)(x.to(accelerator.device))
    print(accelerator.synchronisations)

Its tensors are ordinary ones on torch's spare backend, PrivateUse1, and their storage points into that of a CPU tensor.
Each operation is checked, and then run on those CPU tensors.

torch cannot unregister a backend, and takes this one for the machine's accelerator from then on. So use it in a process
of its own. It has no generators and no `torch.compile`. Its tensors work only inside the context and cannot be
pickled; `torch.save` takes them, and `torch.load` then needs `map_location="cpu"`.
"""

from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from fslkit import devices

NAME = "standin"
SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
WHY_NOT = f"torch {torch.__version__} cannot register a backend from Python"

COPIES = {"copy_", "_to_copy"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # their indices may stay on the CPU
TAKE_CPU_SCALARS = INDEXING | {"fill_", "masked_fill_", "floor_divide"}  # as pointwise operations do
SYNCHRONISING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
# torch 2.11 has no MPS kernel for these, except for the determinant, which the kit does not count on either.
MISSING_ON_MPS = {"linalg_qr", "_linalg_eigh", "_linalg_slogdet", "_linalg_svd", "linalg_lstsq"}

_active = []  # the stand-ins that are open, innermost last


@contextmanager
def stand_in(like="cuda"):
    """Yields the `device`, and a list of the `synchronisations`: the operations for which the host had to wait.

    With like="mps" it also refuses float64, and the factorisations that MPS may lack.
    """
    _register()
    _active.append(SimpleNamespace(device=torch.device(NAME, 0), like=like, synchronisations=[]))
    complete = devices.COMPLETE | ({NAME} if like == "cuda" else set())
    try:
        with (
            mock.patch.object(devices, "COMPLETE", complete),
            mock.patch.object(torch.UntypedStorage, "clone", _clone_storage),  # for deepcopy
            mock.patch.object(torch.Tensor, "__repr__", _describe),  # torch's own turns every mode off
            mock.patch.object(torch.autograd, "_engine_run_backward", _backward_on_this_thread),
            _Mode(),
        ):
            yield _active[-1]
    finally:
        _active.pop()


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})


def _run(op, /, *args, **kwargs):
    """Check an operation, run it on the CPU, and put its results where they belong."""
    name, inputs = op.overloadpacket.__name__, _leaves([*args, *kwargs.values()])
    if not any(map(_on_device, inputs)):
        return op(*args, **kwargs)
    composite = torch.DispatchKey.CompositeImplicitAutograd
    if torch.is_inference_mode_enabled() and op.has_kernel_for_dispatch_key(composite):
        with _Mode():  # otherwise autograd has already broken such an operation into its parts
            return op._op_dk(composite, *args, **kwargs)
    _check(op, name, args, inputs)

    host_args, host_kwargs = _map(_to_host, args), {key: _map(_to_host, value) for key, value in kwargs.items()}
    originals = dict(zip(map(id, _leaves([*host_args, *host_kwargs.values()])), inputs, strict=True))
    results = op(*host_args, **host_kwargs)
    destination = args[0] if name == "copy_" else kwargs.get("device")
    stays_on_host = destination is not None and not _on_device(destination)

    masked = name in INDEXING and any(_on_device(index) and index.dtype == torch.bool for index in args[1])
    if _active and (name in SYNCHRONISING or masked or (name in COPIES and stays_on_host)):
        _active[-1].synchronisations.append(name)

    def place(result):
        if stays_on_host or not isinstance(result, torch.Tensor):
            return result
        if result.dtype == torch.float64 and _like_mps():
            raise TypeError(f"Cannot convert a {NAME} tensor to float64, as MPS does not support it (in {name}).")
        return _to_device(result, originals.get(id(result)))

    return _map(place, results)


def _leaves(values):
    """An operation's arguments, with its lists spread out. torch's own `tree_leaves` takes several times as long."""
    return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map(function, each) for each in value])
    return function(value)


def _backward_on_this_thread(*args, backward=torch.autograd._engine_run_backward, **options):
    with torch.autograd.set_multithreading_enabled(False):  # autograd has no thread for this device
        return backward(*args, **options)


def _check(op, name, args, inputs):
    if name in MISSING_ON_MPS and _like_mps():
        raise NotImplementedError(f"The operator {name} is not implemented for the {NAME} device, as on MPS.")
    if any(isinstance(value, torch.Generator) for value in inputs):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu' (in {name}).")
    if name in COPIES or name.endswith("_like") or name.startswith("new_") or name.startswith("_has_"):
        return
    takes_scalars = torch.Tag.pointwise in op.tags or name in TAKE_CPU_SCALARS or name.startswith("_foreach")
    indices = args[1] if name in INDEXING else []
    for value in inputs:
        if isinstance(value, torch.Tensor) and value.is_cpu and not any(value is index for index in indices):
            written = name.endswith("_") and value is args[0]
            if value.ndim > 0 or written or not takes_scalars:
                raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME} and cpu ({name}).")


def _like_mps():
    return bool(_active) and _active[-1].like == "mps"


def _on_device(value):
    device = value.device if isinstance(value, torch.Tensor | torch.UntypedStorage) else value
    return isinstance(device, torch.device) and device.type == NAME


def _to_host(value):
    """The CPU's view of a tensor, a storage or a device."""
    if not _on_device(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.UntypedStorage):
        return value.host
    return _point(torch.empty(0, dtype=value.dtype), value.untyped_storage().host, value)


def _to_device(host, tensor=None):
    """The device's view of a CPU tensor. An operation in place passes the `tensor` that it has changed."""
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(tensor, _device_storage(host.untyped_storage()), host)


def _point(tensor, storage, layout):
    """`tensor.set_(storage)` by the CPU's kernel, which autograd does not see."""
    set_, keys = torch.ops.aten.set_.source_Storage_storage_offset, torch.DispatchKeySet(torch.DispatchKey.CPU)
    set_.redispatch(keys, tensor, storage, layout.storage_offset(), layout.shape, layout.stride())
    return tensor


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host  # which also keeps the memory alive
    return storage


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    return _device_storage(clone(storage.host)) if _on_device(storage) else clone(storage)


def _describe(tensor, describe=torch.Tensor.__repr__, **options):
    return f"{describe(tensor.cpu())} on {NAME}" if _on_device(tensor) else describe(tensor, **options)


def _autocast(op, *args, **kwargs):
    def lower(value):
        single = isinstance(value, torch.Tensor) and value.dtype == torch.float32
        return value.to(torch.get_autocast_dtype(NAME)) if single else value

    with torch.autocast(NAME, enabled=False):
        return op(*map(lower, args), **kwargs)


def _lstm_cell(from_input, from_hidden, cell, input_bias, hidden_bias):
    keep_new, keep_old, new, output = (from_input + from_hidden + input_bias + hidden_bias).chunk(4, 1)
    cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
    return output.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(from_input, from_hidden, hidden, input_bias, hidden_bias):
    x, h = (from_input + input_bias).chunk(3, 1), (from_hidden + hidden_bias).chunk(3, 1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new + (x[1] + h[1]).sigmoid() * (hidden - new), hidden.new_empty(0)


@cache
def _register():
    """Returns the libraries, since their kernels last only as long as they do."""
    module = backend_registration._DummyBackendModule()
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    module.get_rng_state = module.set_rng_state = lambda *_: None  # it draws from the CPU's global generator
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    everything, library, aten = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
        torch.ops.aten,
    )

    # `torch.tensor` and the like go round the mode, and reach the backend.
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten._local_scalar_dense.default):
        library.impl(op, partial(_run, op), "PrivateUse1")
    library.impl("_copy_from", lambda source, target, *_: _run(aten.copy_.default, target, source), "PrivateUse1")

    # torch expects every accelerator to have these two, which the CPU lacks.
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")

    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in (aten.conv2d, aten.convolution, aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm):
        library.impl(op.default, partial(_autocast, op.default), "AutocastPrivateUse1")
    return everything, library
