"""The normalisations. Each kind is a subclass of `call.Norm`, from which its spellings follow."""

from gradkernels.torch._ops.norm import graph, stock, vectors  # noqa: F401
