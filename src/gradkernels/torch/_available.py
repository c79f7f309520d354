"""Importing this module imports PyTorch, or says how to install it.

It has to come first: under `GRADKERNELS_ENABLE=1`, importing PyTorch imports this package's other
modules, none of which may then be half imported.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    message = 'gradkernels.torch needs PyTorch: run `pip install ".[torch]"` in a checkout'
    raise ModuleNotFoundError(message, name="torch")

importlib.import_module("torch")
