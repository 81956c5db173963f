"""The operating system and the process: files, caches, memory, logs and time."""
