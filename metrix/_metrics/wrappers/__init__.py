"""Metrics that go around another one."""
