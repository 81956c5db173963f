"""Training and scoring of one model. Imports neither Ray nor Optuna."""
