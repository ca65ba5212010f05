"""The data types of service level objectives (SLOs).

Start with `objectives`, which says what was promised, and `status`, which says whether the promise was kept.
`history` tells which version of an objective applied when. `sli`, `engine_totals` and `activity` hold the
counts that objectives are evaluated from, and `captions` has sentences that the terminal and the dashboard
share.
"""
