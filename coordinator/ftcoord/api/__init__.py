"""The clients' ports. Each protocol turns its request into a `Draft`, and updates into answers."""
