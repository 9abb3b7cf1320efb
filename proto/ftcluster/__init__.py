"""What every ftcluster program shares: the protocol, its codecs, and its connections."""
