"""The solver for any task: Newton's method on the decisions that carry weight."""
