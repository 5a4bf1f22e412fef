"""Firth's published results, from the summary tables of the authors' three repositories."""

from typing import NamedTuple


class Result(NamedTuple):
    """Accuracy without the penalty in percent, and the gain from it in points with the half-width of its interval."""

    before: float | None
    gain: float
    half_width: float

    @property
    def is_gain(self) -> bool:
        """Whether its interval lies above zero."""
        return self.gain > self.half_width


# By data set, backbone, head and ways, and then by shots. "dc" has 750 samples a class, and "dc_plain" has none.
# "_l2" marks the gains of L2, and "_unit" the shorter fit on centred features of unit length.
_CELLS: dict[tuple[str, str, str, int], dict[int, tuple[float | None, float, float]]] = {
    ("CIFAR-FS", "S2M2-R", "cosine", 5): {1: (74.96, 0.07, 0.01), 5: (87.43, 0.06, 0), 10: (89.83, 0.05, 0)},
    ("CIFAR-FS", "S2M2-R", "cosine", 20): {1: (47.78, 0.01, 0), 5: (65.26, 0.34, 0), 10: (70.57, 0.42, 0)},
    ("CIFAR-FS", "resnet101", "linear", 16): {
        1: (13.32, 0.08, 0.07),
        5: (21.82, 1.16, 0.10),
        10: (27.91, 2.72, 0.13),
        25: (39.48, 4.99, 0.15),
    },
    ("mini-ImageNet", "S2M2-R", "cosine", 5): {1: (65.17, 0.41, 0.02), 5: (82.60, 0.44, 0.01), 10: (86.82, 0.22, 0.01)},
    ("mini-ImageNet", "S2M2-R", "cosine", 10): {
        1: (50.38, 0.26, 0.01),
        5: (71.15, 0.76, 0.02),
        10: (77.34, 0.52, 0.01),
    },
    ("mini-ImageNet", "S2M2-R", "cosine", 20): {1: (37.56, 0.20, 0), 5: (58.35, 1.17, 0.01), 10: (66.06, 1.06, 0.01)},
    ("mini-ImageNet", "resnet101", "linear", 16): {
        1: (7.66, 0, 0),
        5: (7.84, 0.09, 0.05),
        10: (7.93, 0.90, 0.06),
        25: (8.72, 2.93, 0.06),
    },
    ("mini-ImageNet", "resnet10", "linear", 16): {
        1: (7.90, 0, 0),
        5: (8.26, 0, 0),
        10: (8.21, 0.02, 0.05),
        15: (8.16, 0.19, 0.05),
        20: (8.18, 0.30, 0.06),
        25: (8.23, 0.33, 0.05),
    },
    ("mini-ImageNet", "resnet10", "mlp", 16): {
        1: (7.49, -0.01, 0.05),
        5: (7.97, 0.27, 0.08),
        10: (8.29, 0.70, 0.09),
        15: (8.69, 1.00, 0.10),
        20: (9.36, 1.13, 0.11),
        25: (9.99, 1.24, 0.10),
    },
    ("mini-ImageNet", "resnet10", "linear_l2", 16): {
        1: (7.90, 0.23, 0.04),
        5: (8.26, 0.06, 0.02),
        10: (8.21, 0.04, 0.04),
        15: (8.16, 0.09, 0.04),
        20: (8.18, 0.06, 0.04),
        25: (8.23, 0.08, 0.03),
    },
    ("mini-ImageNet", "resnet10", "mlp_l2", 16): {
        1: (7.49, 0.11, 0.04),
        5: (7.97, 0.04, 0.04),
        10: (8.29, 0.04, 0.04),
        15: (8.69, 0.05, 0.05),
        20: (9.36, 0.08, 0.06),
        25: (9.99, 0.30, 0.08),
    },
    ("tiered-ImageNet", "densenet121", "linear_unit", 5): {
        1: (62.45, 0, 0),
        5: (84.80, 0.07, 0.05),
        10: (88.39, 0.17, 0.10),
    },
    ("tiered-ImageNet", "densenet121", "linear_unit", 20): {
        1: (36.98, -0.06, 0.07),
        5: (62.24, 1.34, 0.10),
        10: (69.19, 1.75, 0.10),
    },
    ("tiered-ImageNet", "S2M2-R", "cosine", 5): {
        1: (73.50, 0.14, 0.03),
        5: (88.00, 0.30, 0.01),
        10: (90.94, 0.21, 0.01),
    },
    ("tiered-ImageNet", "S2M2-R", "cosine", 20): {
        1: (48.81, 0.15, 0.01),
        5: (68.58, 1.13, 0.01),
        10: (74.58, 1.16, 0.01),
    },
    ("tiered-ImageNet", "S2M2-R", "cosine", 150): {
        1: (20.37, 0.19, 0),
        5: (34.89, 2.65, 0.01),
        10: (41.04, 3.25, 0.01),
    },
    ("tiered-ImageNet", "resnet18", "linear", 16): {
        1: (18.49, 0.84, 0.12),
        5: (34.16, 0.32, 0.10),
        10: (41.45, 1.14, 0.10),
        25: (50.43, 2.38, 0.13),
    },
    ("tiered-ImageNet", "S2M2-R", "dc", 5): {1: (74.58, 0.16, 0.04), 5: (88.20, 0.13, 0.03)},
    ("tiered-ImageNet", "S2M2-R", "dc", 10): {1: (61.85, 0.05, 0.02), 5: (79.66, 0.42, 0.04)},
    ("tiered-ImageNet", "S2M2-R", "dc_plain", 10): {1: (59.44, 0.63, 0.03), 5: (80.52, 0.33, 0.03)},
    ("mini-ImageNet to CUB", "S2M2-R", "dc", 10): {1: (37.14, 0.27, 0.03)},
    ("mini-ImageNet to CUB", "S2M2-R", "dc_plain", 10): {1: (36.00, 0.47, 0.04), 5: (59.77, 1.00, 0.04)},
}


def results(head: str, n_way: int, n_shot: int) -> dict[tuple[str, str], Result]:
    """The published results for such episodes, by data set and backbone. CIFAR-FS comes first, if it has one."""
    return {
        key[:2]: Result(*cells[n_shot]) for key, cells in _CELLS.items() if key[2:] == (head, n_way) and n_shot in cells
    }
