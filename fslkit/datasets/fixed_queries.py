"""Episodes that all hold the same classes and the same queries, as the Firth paper's do on mini-ImageNet."""

import torch
from torch import Tensor

from fslkit.datasets.episodes import Episodes

N_QUERY = 60  # the last images of each class, which the paper always takes as its queries


def sample(examples: Tensor, n_shot: int, n_query: int, n_episodes: int, generator: torch.Generator) -> Episodes:
    """From examples (class, example, ...). A class's last `n_query` are its queries, and the rest supply its support.

    Each episode numbers the classes afresh. Episodes that are fitted together share their order of rows, and that
    order must not favour the same class in them all.
    """
    n_way = len(examples)
    pool, queries = examples[:, :-n_query], examples[:, -n_query:]
    classes = torch.rand(n_episodes, n_way, generator=generator).argsort()
    rows = torch.rand(n_episodes, n_way, pool.shape[1], generator=generator).topk(n_shot).indices

    labels = torch.arange(n_way).repeat(n_episodes, 1)
    return Episodes(
        support=pool[classes[..., None], rows].flatten(1, 2),
        support_labels=labels.repeat_interleave(n_shot, 1),
        query=queries[classes].flatten(1, 2),
        query_labels=labels.repeat_interleave(n_query, 1),
    )
