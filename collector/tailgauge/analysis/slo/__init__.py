"""Evaluates service level objectives (SLOs): counts good and bad requests, and gives verdicts and budgets.

Start with `evaluator`. An evaluation passes through these modules:

1. `reader` reads sums from an `SliSource`, and leaves maintenance out.
2. `views` chooses one view of each deployment, so that no request is counted twice.
3. `measurer` turns the sums into one objective's good and total counts. For the time without spans,
   `engines/` adds bounds on them from engines' histograms.
4. `verdicts` and `verdict_rules` turn the counts into a verdict with a reason.
5. `missing/` takes "met" back if data that is missing could have used up the error budget.

The sums themselves are computed by `sli_counts` (from requests) and `usage` (from the agents' samples).
`in_memory` runs all of this on files, without a database.
"""
