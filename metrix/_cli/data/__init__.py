"""Reads the files that the flags name: arrays, pictures and lists."""
