"""The coordinator's side of its workers: their connections, and those it starts itself."""
