"""Array type aliases, threads, hashing, messages and argument validation."""
