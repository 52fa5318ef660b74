"""The active-set method of `_solvers.active_set`, with a row in each lane."""
