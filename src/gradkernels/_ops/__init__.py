"""The operators, in three families. Each has declarations, problems, formulas and back ends.

Beside them stand the activations, which two families share, and `contiguous`, a change of layout.
"""
