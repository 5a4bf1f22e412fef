"""A reproducibility kit for few-shot learning. The notebooks tell the stories; this package backs them."""
