"""The ops that a decoder is made of: one typed face, and a back end for each kind of device."""
