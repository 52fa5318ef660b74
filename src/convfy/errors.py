"""convfy's own exception."""


class ConvergenceError(ArithmeticError):
    """The general solver could not close the duality gap of a row."""
