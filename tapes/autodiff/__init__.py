"""Gradients of functions: `grad` and its kin."""
