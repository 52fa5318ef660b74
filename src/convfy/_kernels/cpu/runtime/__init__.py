"""VectorType types, compilation and threads for Numba. Nothing here knows of a loss."""
