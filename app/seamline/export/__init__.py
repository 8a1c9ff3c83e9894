"""Bundles, EPContext models and Triton repositories."""
