"""Statistics on scores: noise, lost classes and Pareto dominance."""
