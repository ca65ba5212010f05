"""Lets engines' metrics count toward objectives, wherever there are no spans.

Start with `measurement`, which adds them to the counts of spans. `bounds` works out what their histograms can
and cannot tell, and `advice` says what would settle the rest.
"""
