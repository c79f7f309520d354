"""What PyTorch calls at the end of `import torch`, through the entry point `torch.backends`.

It stands outside the package, and imports nothing, since every program in the environment runs it.
"""

import os

VARIABLE = "GRADKERNELS_ENABLE"


def start() -> None:
    """Enable the kernels if the environment asks for it. Never keep the program from running."""
    value = os.environ.get(VARIABLE) or "0"
    if value == "0":
        return
    try:
        if value != "1":
            raise ValueError(f"{VARIABLE} must be 0 or 1, got {value!r}")
        import importlib

        import gradkernels.torch as front_end
        from gradkernels._core.ledger import FOLDER_VARIABLE

        if not hasattr(front_end, "enable"):  # Its own first line is what is importing PyTorch.
            importlib.reload(front_end)
        front_end.enable()
        if os.environ.get(FOLDER_VARIABLE):
            from gradkernels.torch._enable import uncovered  # noqa: F401
    except Exception as error:
        import logging

        logging.getLogger("gradkernels").warning("gradkernels is not enabled: %s", error)
