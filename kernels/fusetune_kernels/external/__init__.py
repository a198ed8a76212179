"""Users' own kernels: the decorator that describes one, and loading one from a file or a package."""
