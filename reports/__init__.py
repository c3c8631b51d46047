"""Judging a replay, and comparing models."""
