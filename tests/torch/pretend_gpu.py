"""The drivers on a device that is not the CPU, and that has a dispatch key of its own.

It is the pretended device of `tests.gpu.pretend`, on which PyTorch's operators run their CPU
kernels, with a GPU's habits. That cannot be undone, so this runs in a process of its own:

    python -m tests.torch.pretend_gpu FOLDER
"""

import functools
import sys
import warnings

import torch
from torch import nn
from torch._decomp import decompositions
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import gradkernels.torch as gkt
from gradkernels.torch import _internals
from gradkernels.torch._ops.spellings import OVERRIDES
from tests.gpu import pretend
from tests.support.checks import assert_all_accurate
from tests.torch.card import OnTheHost, deterministic, scripted
from tests.torch.helpers import in_float64, last, step

_KEY = "PrivateUse1"


class Pretended(OnTheHost):
    def key_to_override(self):
        return _KEY


def _by_cpu(kernel, *arguments, **options):
    def on_host(tensor):
        return tensor if tensor.is_cpu else pretend.on_host(tensor)

    given, named = tree_map_only(torch.Tensor, on_host, (arguments, options))
    results = kernel(*given, **named | ({"device": "cpu"} if "device" in named else {}))
    return tree_map_only(torch.Tensor, pretend.on_npu, results)


def _as_on_a_gpu(name, kernel, *arguments):
    if name == "avg_pool3d_backward" and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} does not have a deterministic implementation")
    if "layer_norm" not in name:
        return _by_cpu(kernel, *arguments)
    wide = tree_map_only(torch.Tensor, torch.Tensor.float, arguments)
    results, narrow = _by_cpu(kernel, *wide), 3 if "backward" in name else 1
    return *(it.to(arguments[0].dtype) for it in results[:narrow]), *results[narrow:]


def install():
    pretend.Npu.get_amp_supported_dtype = lambda _: [torch.float16, torch.bfloat16]
    libraries = pretend.install(), *(torch.library.Library(it, "IMPL") for it in ("aten", "_"))
    _, aten, others = libraries
    others.fallback(lambda it, *given, **named: _by_cpu(it.overloadpacket, *given, **named), _KEY)
    aten.impl("_copy_from", lambda a, b, *_: _by_cpu(torch.Tensor.copy_, b, a), _KEY)
    arange = functools.partial(_by_cpu, torch.ops.aten.arange.default)
    aten.impl("arange", arange, _KEY)  # PyTorch's own would resize a tensor.
    for name in "as_strided", "view", "_reshape_alias":  # They only describe the memory anew.
        aten.impl(name, _internals.replaced_kernel(name, "CPU"), _KEY)
    for name in [name for name, it in OVERRIDES.items() if not it.is_composite]:
        kernel = _internals.replaced_kernel(name, "CPU")
        aten.impl(name, functools.partial(_as_on_a_gpu, name, kernel), _KEY)
    torch.Generator = type("Generator", (), {"__new__": lambda *_, kind=torch.Generator: kind()})
    return libraries


def checked(function, x):
    """Run a step on the device, and give what `report` has for it."""
    with gkt.enable():
        results = step(lambda x: function(x.to("npu")).cpu(), [x])
    rows = {row.operator: row.reason for row in gkt.report().rows}
    assert_all_accurate(results, step(function, in_float64([x])))
    return rows


def on_kernels(*names):
    return dict.fromkeys(names, "")


def overrides():
    x = last(torch.randn(2, 16, 3, 4)).requires_grad_()
    rows = checked(lambda x: functional.max_pool2d(functional.interpolate(x, 5), 2), x)
    names = "upsample_nearest2d", "max_pool2d_with_indices"
    assert rows == on_kernels(*names, *(f"{it}_backward" for it in names)), rows
    rows = checked(lambda x: functional.instance_norm(functional.rms_norm(x, [4])), x)
    assert rows == on_kernels("norm", "norm_grad"), rows
    rows = checked(lambda x: functional.interpolate(x, None, (1.1, 2), "bilinear"), x)
    assert set(rows.values()) == {"an axis that is scaled but keeps its size"}
    with gkt.enable():
        half = x.detach().bfloat16().to("npu")
        functional.layer_norm(half, [4]), functional.avg_pool2d(x, 2)
    assert [row.ran_on for row in gkt.report().rows] == ["gradkernels"] * 2, gkt.report()


def fused():
    layers = nn.GroupNorm(2, 16, affine=False), nn.SiLU()
    x, model = last(torch.randn(2, 16, 3, 4)).to("npu"), gkt.fuse(nn.Sequential(*layers))
    with gkt.enable():
        assert model(x).is_contiguous()
    assert gkt.report().count("group_norm_swish") == 1, gkt.report()


def deterministic_mode():
    volume, stock = torch.randn(2, 2, 3, 4, 4, requires_grad=True), vars(decompositions).copy()
    with deterministic():
        rows = checked(lambda x: functional.avg_pool3d(x, 2), volume)
        assert rows["avg_pool3d_backward"] == "", rows
        rows = checked(lambda x: functional.interpolate(x, None, 1.5, "trilinear"), volume)
        assert rows == on_kernels("resize", "resize_grad"), rows
        with gkt.enable():  # Only for CUDA does `functional` call this itself.
            found = decompositions.max_pool3d_with_indices(volume.to("npu"), 2, [], 0, 1, False)
        expected = functional.max_pool3d(volume, 2, return_indices=True)
        assert all(map(torch.equal, [it.cpu() for it in found], expected))
        assert gkt.report().count("max_pool") == 1, gkt.report()
    assert vars(decompositions) == stock


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    torch.manual_seed(0)
    _libraries = install()
    with scripted(sys.argv[1], "npu", Pretended()):
        overrides(), fused(), deterministic_mode()
