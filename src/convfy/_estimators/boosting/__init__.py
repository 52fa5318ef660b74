"""What `convfy.lightgbm` and `convfy.xgboost` share."""
