"""The direct algorithm: one multiplication for each position, tap and pair of channels.

"direct" runs its lanes along the result's channels. Where a group has too few to fill a vector,
"thin" runs them along the positions, and "depthwise" along the groups.
"""
