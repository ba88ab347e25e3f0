"""Reads files of predictions, for `metrix evaluate`."""
