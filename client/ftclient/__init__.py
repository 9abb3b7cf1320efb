"""The clients of ftcluster: a Python library and `ftctl`."""
