"""Firth's gain in points on CIFAR-FS, by (head, n_way, n_shot), from the authors' summary tables.

The linear head's are on ResNet-101 features, and the cosine head's on S2M2-R features.
"""

GAIN = {
    ("linear", 16, 1): 0.08,
    ("linear", 16, 5): 1.16,
    ("linear", 16, 10): 2.72,
    ("linear", 16, 25): 4.99,
    ("cosine", 5, 1): 0.07,
    ("cosine", 5, 5): 0.06,
    ("cosine", 5, 10): 0.05,
    ("cosine", 20, 1): 0.01,
    ("cosine", 20, 5): 0.34,
    ("cosine", 20, 10): 0.42,
}
