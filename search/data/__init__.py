"""Reads, splits and decodes the images of a data set."""
