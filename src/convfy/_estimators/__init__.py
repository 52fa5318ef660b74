"""What the linear and the boosted estimators share."""
