"""A hierarchy on the CPU, with a row in each lane. `_solvers.hierarchy` has the formulas."""
