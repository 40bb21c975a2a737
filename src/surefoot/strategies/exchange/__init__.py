"""Summing gradients over processes: buckets, the reducer, and a sum in a fixed order."""
