"""Judging a replay."""
