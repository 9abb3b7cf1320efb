"""The decisions. Events go in and messages come out, with no sockets, clock or torch."""
