"""The clients' ports. Each protocol turns its request into RequestParams, and spells answers."""
