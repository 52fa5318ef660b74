"""Kernels run a loss over a batch of rows. `table` chooses one for each task and device."""
