"""The experiments' networks, in Flax, and a sparse matrix for linear models of text.

Each image network maps (batch, height, width, channels) to features; the head is the inner problem's.
"""
