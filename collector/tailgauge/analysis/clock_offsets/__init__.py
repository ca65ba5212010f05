"""Puts spans and samples from machines whose clocks differ on one time line.

`correction` applies the offsets that agents measure. `alignment` checks the result against the data itself,
which also covers senders that no agent watches.
"""
