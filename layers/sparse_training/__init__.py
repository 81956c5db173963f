"""Training of sparse convolutions on a CPU, at a cost in proportion to their non-zeros."""
