"""Streaming next-cell prediction that abstains to hold an error rate."""
