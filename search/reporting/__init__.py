"""Results as tables, CSV, plots and progress lines."""
