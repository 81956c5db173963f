"""The study file: its schema, its parser and the user code that it references."""
