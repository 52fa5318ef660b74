"""convfy against tuned cross-entropy on public data. See docs/results.md."""
