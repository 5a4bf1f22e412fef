"""The data and weights of Swapnil Ahlawat's MOCA study. They state no licence, so the kit reads them and ships none."""

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from fslkit.datasets import downloads, sources

T = TypeVar("T")
REPOSITORY = "swapnil-ahlawat/Continuous_Meta-Learning_Without_Tasks"
_COMMIT_URL = f"https://raw.githubusercontent.com/{REPOSITORY}/d9022957ea052f4daf3755013ad25b09ec4325b0"
URL = f"{_COMMIT_URL}/datasets"
_WEIGHTS_URL = f"{_COMMIT_URL}/weights"
SHA256 = {
    "bouncingBalls_test.pt": "cba5487d3d5e8d56a241f3f5db8c27d37d974367a15e9e09971fd0f9807da6e3",
    "bouncingBalls_train.pt": "a1b176a88b915d0638cca0d4d0a71cd36844ad621f41831dd794f0ed223fbb12",
    "euclidean_test_oracle.pt": "32fa0c51524b600ddcfeb4910faeebdf26aecda3b438dbd3cc019373cc1cda25",
    "euclidean_train_oracle.pt": "d9caa78eb6db0413b0dd127e52947ed315b8c8b184a2ce1daa5d325902eb5235",
}
_WEIGHTS_SHA256 = {
    "weights_MOCA_1.pt": "46f2949af36fc04d0bdc1b007bf94f149889b05bc861598b92ef9c7148b830df",
    "weights_MOCA_10.pt": "99f5bddeeda0e53a5b0fdc44890d889a9a334c94d00192d46413772df9f4d478",
    "weights_MOCA_25.pt": "3fafc5f704cfd58b2407f6270de137314c6c80f58864bff512d89aaa7da61321",
    "weights_MOCA_5.pt": "e76afe057a2ddd9bebddb054fe5ac0bd0851eb8ae9e5decd4629d1e437db2ca1",
    "weights_MOCA_50.pt": "b9aff6ec60b325fb525d857abced9e9b2d789a88f68d4fb762c8dd79e851bed2",
    "weights_MOCA_Uniform_B.pt": "10ad3fafdbe9b4516b08d2d3aecb1837b80f6617ad3aaff07e204e89e064a8c2",
    "weights_MOCA_lstm.pt": "814227c1bb0dfe2557103013a766a1720c7f3f7420891f0e6c8bd82d115cfafa",
    "weights_lstm.pt": "85a75baf98d30492ae81df3defca65dc768c57a04072469cacc8dcc478ffa260",
    "weights_oracle.pt": "9001d30764c65e927c376c94e2486c92a0bbf9c74991928658a09560497e711f",
    "weights_trainOnEverything.pt": "ca6d313769849c9b9865985434b67ed6c71bbd76128c98bd435e08c5076bf86f",
}

# The study's released models, by the kit's names for them.
CNP_WEIGHTS = {
    **{f"hazard_{percent / 100:g}": f"weights_MOCA_{percent}.pt" for percent in (1, 5, 10, 25, 50)},
    "uniform": "weights_MOCA_Uniform_B.pt",
    "everything": "weights_trainOnEverything.pt",
    "oracle": "weights_oracle.pt",
}
LSTM_WEIGHTS = {"moca": "weights_MOCA_lstm.pt", "baseline": "weights_lstm.pt"}
_KIT_KEYS = {  # from the study's names for its layers
    r"^baseModel\.": "",
    r"^(mlp1|encoder)\.layers": "encoder",
    r"^(mlp2|decoder)\.layers": "decoder",
    r"^lstm\.(.*)_l0": r"cell.\1",
}


def choose(dataset: str, study: Callable[[], T], generated: Callable[[], T]) -> T:
    """Load the "study" or the "generated" data. "auto" is the study's, or generated if that cannot be downloaded."""
    if dataset == "auto":
        return sources.real_or_stand_in(study, generated)
    return {"study": study, "generated": generated}[dataset]()


def load(name: str) -> Any:
    """The tensors of one file, downloaded if need be."""
    return _load(f"moca-study/{name}", f"{URL}/{name}", SHA256[name])


def load_weights(name: str) -> dict[str, torch.Tensor]:
    """The state dict in one of the study's released files, downloaded if need be, under the kit's names for layers."""
    state = _load(f"moca-study/weights/{name}", f"{_WEIGHTS_URL}/{name}", _WEIGHTS_SHA256[name])
    for pattern, replacement in _KIT_KEYS.items():
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    return state


def released(files: Mapping[str, str], notice: Callable[[str], object]) -> dict[str, dict[str, torch.Tensor]]:
    """`load_weights` for each model of `CNP_WEIGHTS` or `LSTM_WEIGHTS`. With no network it gives none, and a notice."""
    try:
        return {name: load_weights(file) for name, file in files.items()}
    except sources.NoNetwork as error:
        notice(f"The study's released weights are left out. {error}")
        return {}


def _load(file: str, url: str, checksum: str) -> Any:
    """`file` is its place in a data folder."""
    folder, _, name = file.rpartition("/")

    def fetch(draft: Path) -> None:
        downloads.fetch(f"the MOCA study's {name}", url, draft, checksum)

    in_repository = "/".join(url.split("/")[-2:])
    remedy = f"Put {in_repository} from github.com/{REPOSITORY} in DIR/{folder}/ and set FSLKIT_DATA=DIR."
    path = sources.find(file) or sources.download(file, fetch, remedy)
    if hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
        raise ValueError(f"{path} is not the study's file: its checksum differs. Delete or replace it.")
    return torch.load(path, map_location="cpu", weights_only=True)
