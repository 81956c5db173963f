"""Inspects and normalizes arbitrary torch modules."""
