"""What the whole package builds on: array libraries, problems and batches."""
