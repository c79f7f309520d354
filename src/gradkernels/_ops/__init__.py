"""The operators, in three families. Each has declarations, problems, formulas and back ends."""
