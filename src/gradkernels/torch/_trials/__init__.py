"""On a GPU, a kernel earns the calls that the program did not ask it to take, in *trials*.

Each new call, as its tensors' shapes, strides and types and its other arguments describe it, is
first run by both sides on random numbers, and the results are compared. So no call reaches a kernel
that has not been compiled, launched and found right for just that call. The two sides are timed
only once for each *kind* of call (`kinds.py`), and that *verdict* is kept on disk.
"""

from gradkernels.torch._trials.race import Contest
from gradkernels.torch._trials.verdicts import forget, objection

__all__ = ["Contest", "forget", "objection"]
