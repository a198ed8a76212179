"""The built-in operations, a folder each."""
