"""Kernels, collectives and hardware checks, on tensors and integers. Every private torch call is in this package."""
