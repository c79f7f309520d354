"""Importing this module says how to install PyTorch, if it is missing."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    message = 'gradkernels.torch needs PyTorch: run `pip install ".[torch]"` in a checkout'
    raise ModuleNotFoundError(message, name="torch")
