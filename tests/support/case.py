"""A call of an operator as a value, which a test can vary, run and inspect."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

import gradkernels as gk
from gradkernels._core import signature
from gradkernels._core.operator import describer
from gradkernels._core.reference import in_float64
from tests.support import storage

NEVER_DECLINE = ("direct", "thin")
_HIFLOAT8_NAN = 0x80


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@dataclass(frozen=True)
class Case:
    """An operator and its arguments, by name. Results always come as a tuple."""

    function: Callable
    arguments: dict

    def __getitem__(self, name):
        return self.arguments[name]

    def but(self, **changes):
        return replace(self, arguments=self.arguments | changes)

    def writing_to(self, outs):
        """With `out`, given as one array or None for each result."""
        return self.but(out=outs[0] if len(outs) == 1 else tuple(outs))

    def run(self):
        return _as_tuple(self.function(**self.arguments))

    def reference(self):
        name = self.function.__name__
        public = name in gk.__all__ and getattr(gk.reference, name)
        return _as_tuple((public or in_float64(self.function))(**self.arguments))

    def explain(self):
        return gk.explain(self.function, **self.arguments)

    def describe(self):
        return describer(self.function)(**self.arguments)

    @property
    def arrays(self):
        """The input arrays of floats, by name. The first is the one that sets the call's type."""
        kinds = (np.ndarray, torch.Tensor, gk.hifloat8.Array)
        names = [port.name for port in self.describe().problem.inputs if not port.holds_indices]
        return {name: self[name] for name in names if isinstance(self.arguments.get(name), kinds)}

    @property
    def activations(self):
        """The ports of the activations and gradients that are given as arrays."""
        ports, arrays = self.describe().problem.inputs, self.arrays
        return [port for port in ports if port.channel_axis is not None and port.name in arrays]

    def map(self, transform, names=None):
        """With `transform` applied to the named input arrays, by default to all of floats.

        Indices then move to the library and device of those.
        """
        changes = {name: transform(self[name]) for name in names or self.arrays}
        if not names and "indices" in self.arguments:
            changes["indices"] = _beside(next(iter(changes.values())), self["indices"])
        return self.but(**changes)

    def stored(self, layout, names=None):
        """With activations in `layout` in memory, whatever `data_format` says."""
        of_indices = [port for port in self.describe().problem.inputs if port.holds_indices]
        changes = {
            port.name: storage.in_order(self[port.name], port.order(layout == "last"))
            for port in self.activations + of_indices
            if names is None or port.name in names
        }
        return self.but(**changes)

    def implementation_names(self):
        return list(self.describe().back_ends.cpu())

    def implementations(self):
        """This case, forced onto each implementation that takes it."""
        forced = []
        for name in self.implementation_names():
            case = self.but(implementation=name)
            try:
                case.explain()
            except gk.InvalidArgumentError as error:
                if name in NEVER_DECLINE or "declines" not in str(error):
                    raise
            else:
                forced.append(case)
        return forced

    def plans(self):
        """`implementations`, and the case itself where the library would plan it another way."""
        forced = self.implementations()
        plans = [(plan.implementation, plan.tiling) for plan in (it.explain() for it in forced)]
        default = self.explain()
        return forced if (default.implementation, default.tiling) in plans else [*forced, self]

    def run_guarded(self):
        """Run on NumPy arrays where stray reads, stray writes and missing writes all show.

        Results and workspace start as NaN between guard bands, and gapless inputs lie among NaNs.
        """
        case = self.map(_among_nans)
        call = case.describe()
        fences, outs = {}, []
        for index, form in enumerate(signature.result_forms(call.problem, call.forms()[0])):
            if form:
                size = np.prod(form.shape) * form.dtype.size
                fence = fences[f"result {index}"] = storage.Fenced(size, form.dtype.size)
            outs.append(form and fence.array(form.shape, form.dtype.numpy, form.strides))
        call = case.writing_to(outs).describe()
        binding = call.bind()
        workspace = fences["the workspace"] = storage.Fenced(binding.workspace_bytes)
        before = _contents(case)
        binding.run_in(call.addresses(), workspace.address)
        overrun = [name for name, fence in fences.items() if not fence.intact()]
        assert not overrun, f"wrote outside {overrun}:\n{case.explain()}"
        inputs_unchanged = _contents(case) == before
        assert inputs_unchanged, f"wrote to an input:\n{case.explain()}"
        return tuple(outs)


def _beside(array, indices):
    array = gk.hifloat8.to_bits(array) if isinstance(array, gk.hifloat8.Array) else array
    return torch.as_tensor(indices, device=array.device) if torch.is_tensor(array) else indices


def _among_nans(array):
    if isinstance(array, gk.hifloat8.Array):
        bits = gk.hifloat8.to_bits(array)
        return gk.hifloat8.from_bits(
            storage.among_nans(bits, _HIFLOAT8_NAN) if bits.flags.c_contiguous else bits
        )
    gapless = array.size and np.empty_like(array).strides == array.strides
    return storage.among_nans(array) if gapless and array.flags.behaved else array


def _contents(case):
    return [
        (gk.hifloat8.to_bits(array) if isinstance(array, gk.hifloat8.Array) else array).tobytes()
        for array in case.arrays.values()
    ]
