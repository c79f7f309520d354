"""On a GPU, a kernel earns its calls in *trials*.

Each new call, as its tensors' shapes, strides and types and its other arguments describe it, is
first run by both sides on random numbers, and the results are compared. The two sides are timed
only once for each *kind* of call (`kinds.py`), and that *verdict* is kept on disk.
"""

from gradkernels.torch._trials.race import Contest, by_host
from gradkernels.torch._trials.verdicts import forget, objection

__all__ = ["Contest", "by_host", "forget", "objection"]
