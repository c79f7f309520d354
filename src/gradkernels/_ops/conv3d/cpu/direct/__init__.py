"""The direct algorithm: one multiplication for each position, tap and pair of channels.

"direct" runs its lanes along the result's channels. "thin" is the same with lanes along the
positions, for groups that have too few channels to fill a vector.
"""
