"""What differs between PyTorch's devices: whether the kernels can run there, and should."""

from torch import Tensor

from gradkernels.torch._devices.base import Device, Meta
from gradkernels.torch._devices.cpu import Cpu
from gradkernels.torch._devices.cuda import Cuda

DEVICES: dict[str, Device] = {"cpu": Cpu(), "cuda": Cuda(), "meta": Meta()}
"""The kinds of device, by `torch.device.type`."""

_ANY_OTHER = Device()


def device_of(tensor: Tensor) -> Device:
    """The description of the device that a tensor is on."""
    return DEVICES.get("cpu" if tensor.is_cpu else tensor.device.type, _ANY_OTHER)
