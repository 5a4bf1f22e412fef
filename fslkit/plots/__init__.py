"""Data frames and arrays to figures and videos. Nothing here computes a result."""
