"""A run on disk: its schemas, its Optuna database and the results that are read from it."""
