"""Chains of elementwise steps, perhaps ending in sums, in one pass over their arrays.

They are not operators: only a compiled graph makes them, after it has been differentiated.
"""
