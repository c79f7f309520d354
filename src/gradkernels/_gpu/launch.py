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
    """The array's size in bytes."""
    slot: int | None
    """The array's index among the call's addresses; None for the workspace."""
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
    """The most registers of a thread. Left alone, ptxas may spill some to fit one more program."""
    takes_tf32: bool = False
    """Whether its float32 products use plain TF32 where PyTorch allows that for convolutions."""

    def keywords(
        self, chip: Chip, pointer: Callable[[Extent | Table], Any], allows_tf32: bool = False
    ) -> dict[str, Any]:
        """The arguments and compiler options on a chip. `pointer` makes each pointer argument."""
        keywords = {
            name: pointer(value) if isinstance(value, (Extent, Table)) else value
            for name, value in self.arguments.items()
        }
        keywords["first_program"] = 0 if self.programs > chip.most_programs else None
        if "TF32" in self.kernel.arg_names:
            products = 1 if allows_tf32 and self.takes_tf32 else 3
            keywords["TF32"] = products if chip.vendor == "cuda" else 0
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
