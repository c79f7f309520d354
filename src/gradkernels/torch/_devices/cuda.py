"""NVIDIA's and AMD's GPUs, both of which PyTorch calls "cuda"."""

from gradkernels._core.operator import OPERATORS
from gradkernels._core.settings import is_on
from gradkernels.torch._devices.base import Device


class Cuda(Device):
    """A GPU. Its kernels have never been timed, so an implicit call needs the user's wish."""

    autocast_widens = "group_norm", "layer_norm", "interpolate"

    def __init__(self) -> None:
        self._planned = {it.name for it in OPERATORS.values() if it.back_ends.gpu}

    def refusal(self, operator: str, is_implicit: bool) -> str | None:
        if operator not in self._planned:
            return "no GPU kernel"
        is_wanted = not is_implicit or is_on("GRADKERNELS_GPU", False)
        return None if is_wanted else "on a GPU, without GRADKERNELS_GPU=1"
