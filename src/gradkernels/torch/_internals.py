"""The private parts of PyTorch that eager calls need. Graphs and the launcher have their own."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import BuiltinFunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_fx_tracing = torch.fx._symbolic_trace.is_fx_symbolic_tracing


def untraced(kernel: F) -> F:
    """Keep Dynamo out of a kernel that the dispatcher calls between two compiled graphs.

    `torch.compiler.disable` would import Dynamo: a second and 100 MiB, lost on an eager program.
    """
    frames = _C._dynamo.eval_frame
    itself = callees = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(itself, callees))
    return kernel


def constant(function: Callable[[], str]) -> Callable[[], str]:
    """A function that runs once, on first use. Dynamo takes its result and does not trace it."""
    cached = functools.cache(function)

    def known() -> str:
        return cached()

    vars(known)["_dynamo_marked_constant"] = True
    return known


def probe(name: str) -> Callable[..., Any]:
    """PyTorch's own CPU kernel as a function of a NumPy array, which no override or tracer sees."""
    kernel = replaced_kernel(name, "CPU")

    def run(array: Any, *arguments: Any) -> Any:
        with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._DisableFuncTorch():
            return kernel(torch.from_numpy(array), *arguments).numpy()

    return run


def below_autograd() -> AbstractContextManager[None]:
    """A context in which operators skip their autograd kernels."""
    return cast("AbstractContextManager[None]", _C._AutoDispatchBelowAutograd())


def in_function_transform() -> bool:
    """Whether `vmap`, `grad` or another transform of `torch.func` is running."""
    return cast("bool", _C._are_functorch_transforms_active())


def in_forward_mode() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return forward_ad._current_level >= 0


def is_tracing() -> bool:
    """Whether Dynamo, export or AOTAutograd is recording the calls, on tensors without values."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


@contextmanager
def beside_compilation() -> Iterator[None]:
    """Within a compiler's back end, a context for calls that nothing records or counts.

    A graph that is compiled in it gets its backward at once: PyTorch cannot nest the lazy way.
    """
    config: Any = importlib.import_module("torch._functorch.config")
    modes, keep = torch.utils._python_dispatch._disable_current_modes, Tensor.detach
    with modes(), torch._guards.tracing(None), torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(keep, keep):  # Hides a checkpoint's.
            with config.patch(force_non_lazy_backward_lowering=True):
                yield


def in_symbolic_trace() -> bool:
    """Whether `torch.fx.symbolic_trace` is recording. Even reading a parameter is a step then."""
    return not is_tracing() and _is_fx_tracing() and not modes()


def in_jit_trace() -> bool:
    """Whether `torch.jit.trace` is recording. Sizes are tensors then."""
    return cast("bool", torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def in_onnx_export() -> bool:
    """Whether `torch.onnx.export` is recording. Importing that module to ask would take long."""
    onnx = sys.modules.get("torch.onnx")
    return hasattr(onnx, "is_in_onnx_export") and bool(torch.onnx.is_in_onnx_export())


_DEVICE_KEYS = _C.DispatchKey.CPU, _C.DispatchKey.CUDA, _C.DispatchKey.PrivateUse1


def is_eager(keys: Any, or_gpu: bool = False) -> bool:
    """Whether a call with these dispatch keys meets only reverse-mode autograd, and a device.

    That is the CPU, or with `or_gpu` also a GPU or an NPU.
    """
    if in_function_transform() or in_forward_mode() or _C._is_tracing():
        return False
    key = (keys & _C._after_autograd_keyset).highestPriorityTypeId()
    return key in _DEVICE_KEYS[: 3 if or_gpu else 1]


def has_cuda_autocast(name: str) -> bool:
    """Whether autocast changes the types of one of ATen's operators on a GPU, in this release."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"))


def has_triton() -> bool:
    """Whether Inductor can generate code for this machine's GPUs."""
    return bool(importlib.import_module("torch.utils._triton").has_triton())


def is_expanded_weight(value: object) -> bool:
    """Whether `value` stands in for a parameter to collect per-sample gradients, as in Opacus."""
    return type(value).__name__ == "ExpandedWeight"


SETTINGS = _C._get_mkldnn_enabled, _C._get_nnpack_enabled, _C.get_num_threads, _C._is_tracing
"""Functions for what decides, besides a call's arguments, its route and its result's layout."""

AUTOGRAD_SETTINGS = (
    _C.is_grad_enabled,
    _C._are_functorch_transforms_active,
    functools.partial(getattr, forward_ad, "_current_level"),
)
"""Functions for what else decides a route above autograd."""

KEY_SETS = {_C.DispatchKeySet: _C.DispatchKeySet.raw_repr}
"""The class of a call's dispatch keys, and the function that makes an integer of those."""

is_profiling = _C._autograd._profiler_enabled

profiled = _C._profiler._RecordFunctionFast
"""From a name to a context that is an event in a profile."""


def replaced_kernel(name: str, key: str) -> Callable[..., Any]:
    """The kernel that ATen's overload `name` now has for a device, ready to be called."""
    kernel = torch.library.get_kernel(f"aten::{name}", key)
    return functools.partial(kernel.call_boxed, _C.DispatchKeySet(_C._parse_dispatch_key(key)))


def in_context(context: Callable[[], AbstractContextManager[Any]], function: F) -> F:
    """`function` within a new `context()` on each call, or on each resumption of a generator."""
    return cast("F", torch.utils._contextlib.context_decorator(context, function))  # type: ignore[no-untyped-call]


@functools.cache
def arguments_of(operator: Any) -> dict[str, tuple[bool, Any]]:
    """For each argument in an operator's schema, whether it is a tensor, and its default."""
    arguments = operator._schema.arguments
    return {it.name: ("Tensor" in str(it.type), it.default_value) for it in arguments}


HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
"""A module's attributes that hold the hooks on its calls."""

COMMON_HOOKS = [f"nn.modules.module._global{it}" for it in HOOKS]
"""The paths under `torch` of the hooks on all modules' calls."""


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook of its own, or of all modules, watches its calls. Dynamo can follow this."""
    common = torch.nn.modules.module
    forward = module._forward_hooks or module._forward_pre_hooks or common._global_forward_hooks
    backward = module._backward_hooks or module._backward_pre_hooks or common._global_backward_hooks
    before = common._global_forward_pre_hooks or common._global_backward_pre_hooks
    return bool(forward or backward or before)


def class_of(module: object) -> type:
    """A module's class. Where one is registered twice, `torch.export` gives each a subclass."""
    kind = type(module)
    return kind.__bases__[1] if hasattr(kind, "reset_proxy_mapping") else kind


def qualified(kind: type) -> str:
    """A class's package and name, such as "monai.Swish"."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def is_pytorchs(function: Any) -> bool:
    """Whether a function was defined in PyTorch. Its name cannot tell: wrappers copy it."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return isinstance(function, BuiltinFunctionType) or home.partition(".")[0] == "torch"


def tensors_of(module: torch.nn.Module) -> list[Tensor | None]:
    """A module's own parameters and buffers."""
    return [*module._parameters.values(), *module._buffers.values()]


def named_tensors_of(module: torch.nn.Module) -> list[Any]:
    """The names of a module's own parameters and buffers, and then those tensors."""
    parameters, buffers = module._parameters, module._buffers
    return [*parameters, *buffers, *parameters.values(), *buffers.values()]


def modes() -> list[object]:
    """The active `TorchFunctionMode`s and, unless Dynamo is tracing, `TorchDispatchMode`s."""
    found = [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]
    if torch.compiler.is_dynamo_compiling():
        return found
    return found + [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def in_checkpoint() -> bool:
    """Whether non-reentrant checkpointing counts the saved tensors, in its first or second run."""
    if is_tracing():
        return False
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[1], "__module__", "") == "torch.utils.checkpoint"


def is_quiet(input: object) -> bool:
    """Whether the input is a plain tensor, and no tracer, mode or checkpoint follows the calls."""
    if _is_dynamo_compiling() or type(input) is not Tensor or _C._is_tracing():
        return False
    if _C._len_torch_function_stack() or _C._len_torch_dispatch_stack() or _is_fx_tracing():
        return False
    return _C._autograd._top_saved_tensors_default_hooks(False) is None or not in_checkpoint()


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether the tensor's class implements operators itself, and so may not know ours."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def children(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module | None]]:
    """A module's children by name. Unlike `named_children`, it lists one that is shared twice."""
    return list(module._modules.items())


def pads_of(convolution: Any) -> list[int]:
    """What a convolution module gives to `functional.pad`."""
    return list(convolution._reversed_padding_repeated_twice)


def _convolution_backend(
    input: Tensor, weight: Tensor, *attributes: Any
) -> tuple[Tensor, Tensor, Any]:
    """The tensors as PyTorch's own implementation gets them, and which one that is."""
    if input.ndim == 3:  # PyTorch copies the input to be contiguous, and then convolves in 2D.
        input = (input if input.is_contiguous() else input.new_empty(input.shape)).unsqueeze(2)
        weight = weight.unsqueeze(2)
        stride, padding, dilation, transposed, extra, groups = attributes
        attributes = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], groups
    return input, weight, _C._select_conv_backend(input, weight, None, *attributes)


def convolution_is_channels_last(input: Tensor, weight: Tensor, *attributes: Any) -> bool:
    """The layout of PyTorch's own results, given the arguments of `convolution` from stride on."""
    if input.stride(1) > input.stride(-1) and weight.stride(1) > weight.stride(-1):
        return False
    chosen = _convolution_backend(input, weight, *attributes)
    return _C._conv_determine_backend_memory_format(*chosen) is not torch.contiguous_format


def convolution_has_onednn(input: Tensor, weight: Tensor, *attributes: Any) -> bool:
    """Whether PyTorch would run oneDNN, and not its own matrix products."""
    return not _convolution_backend(input, weight, *attributes)[2].name.startswith("Slow")


def suggests_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch gives channels-last results for this input."""
    if tensor.ndim < 4 or tensor.stride(1) > tensor.stride(-1):
        return False
    return torch._prims_common.suggest_memory_format(tensor) is not torch.contiguous_format


def reshaped(fresh: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of a tensor that nothing else holds, which autograd does not treat as a view."""
    return cast("Tensor", torch.ops.aten._unsafe_view(fresh, shape))


def is_idle(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor refers to the storage."""
    return bool(_C._storage_Use_Count(storage._cdata) == 1)


def keep_composite(name: str, device_key: str) -> Callable[[], None]:
    """Let export take an operator apart although it now has a kernel. Returns the undoing."""
    operator = getattr(torch.ops.aten, name).default
    key = getattr(_C.DispatchKey, f"Autograd{device_key}")

    def in_parts(*arguments: Any, **options: Any) -> Any:
        if (result := operator.decompose(*arguments, **options)) is not NotImplemented:
            return result
        with below_autograd():  # Export was asked to keep it whole.
            return operator(*arguments, **options)

    def undo() -> None:
        if operator.py_kernels.get(key) is in_parts:
            del operator.py_kernels[key]
            operator._dispatch_cache.clear()

    if key not in operator.py_kernels:
        operator.py_impl(key)(in_parts)
    return undo


def wrap_decomposition(name: str, wrapper: Callable[[Any], Any]) -> Callable[[], None]:
    """Wrap a function that `torch.nn.functional` looks up on each call. Returns the undoing."""
    functions = vars(importlib.import_module("torch._decomp.decompositions"))
    originals = {name: functions[name]} if name in functions else {}  # Releases differ.
    functions.update({key: wrapper(it) for key, it in originals.items()})
    return functools.partial(functions.update, originals)


def unregister(library: Any) -> None:
    """Remove a library's kernels now, and not when it is collected."""
    library._destroy()
