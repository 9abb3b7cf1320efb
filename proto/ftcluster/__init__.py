"""What every ftcluster program shares: the protocol, its codecs, and its connections."""

__version__ = "0.1.0"
