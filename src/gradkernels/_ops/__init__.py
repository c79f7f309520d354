"""The operators, in three families. Each has declarations, problems, formulas and back ends.

Beside them stand the activations, which two families share; `contiguous`, a change of layout;
and `elementwise`, the kernel for what is left of a compiled graph.
"""
