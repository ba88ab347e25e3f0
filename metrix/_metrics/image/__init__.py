"""Metrics that compare pictures, or the features of pictures."""
