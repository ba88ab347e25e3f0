"""The catalogue, with a file or a package for each domain."""
