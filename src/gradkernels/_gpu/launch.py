"""One launch of a Triton kernel, apart from the addresses that it will run on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._core.dtypes import DType
from gradkernels._gpu.chips import Chip
from gradkernels._gpu.tables import Table


class Extent(NamedTuple):
    """A pointer argument: one of the call's arrays, or a part of the workspace."""

    dtype: DType
    size: int
    """In bytes."""
    slot: int | None
    """None for the workspace."""
    offset: int = 0


@dataclass(frozen=True)
class TritonLaunch:
    """A kernel, its number of programs, and its arguments by name."""

    kernel: Any
    programs: int
    arguments: dict[str, Any]
    warps: int = 4
    stages: int = 1
    """The depth of the software pipeline that feeds `tl.dot`."""
    registers: int | None = None
    """For each thread. Left to itself, ptxas may spill a few to fit in one more program."""
    takes_tf32: bool = False
    """Whether its float32 products may be as rough as PyTorch's convolutions are allowed to be."""

    def keywords(
        self, chip: Chip, pointer: Callable[[Extent | Table], Any], allows_tf32: bool = False
    ) -> dict[str, Any]:
        """The arguments and compiler options for a chip, starting with its first program."""
        keywords = {
            name: pointer(value) if isinstance(value, (Extent, Table)) else value
            for name, value in self.arguments.items()
        }
        keywords["first_program"] = 0 if self.programs > chip.most_programs else None
        if "TF32" in self.kernel.arg_names:
            keywords["TF32"] = (chip.vendor == "cuda") * (
                1 if allows_tf32 and self.takes_tf32 else 3
            )
        if self.registers and chip.vendor == "cuda":
            keywords["maxnreg"] = self.registers
        if chip.vendor == "npu":
            keywords["multibuffer"] = False  # Tiles are sized for one copy in the buffer.
        return keywords | {
            "num_warps": self.warps,
            # AMD's chips have 64 KiB of shared memory, and their pipeliner is made for two stages.
            "num_stages": min(self.stages, 2) if chip.vendor == "hip" else self.stages,
            # Kernels say `tl.fma` where they mean it; some rely on a product being rounded.
            "enable_fp_fusion": False,
        }
