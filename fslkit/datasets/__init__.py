"""Turn files and seeds into tensors, episodes and streams. Nothing here knows a model."""
