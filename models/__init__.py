"""Backbones, selectors, thresholds, training, saved models and the registry."""
