"""What a network contains: its layers, head, channel groups and MACs."""
