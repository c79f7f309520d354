"""Aliases for the modules under which pickles of format version 1 name the operators."""

import sys

for _folder in "avg_pool", "conv3d", "group_norm_swish", "resize_bicubic":
    for _name in f"gradkernels._ops.{_folder}", f"gradkernels._ops.{_folder}.api":
        sys.modules[_name] = sys.modules["gradkernels"]
