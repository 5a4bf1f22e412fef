"""How much does the score of a model of the MAML study depend on which alphabets it is tested on?

    python benchmarks/alphabets.py [5w1s 5w5s 20w1s 20w5s] [--classes 4000]

The study takes its characters in the order of its file system, so its test alphabets are unknown. This scores a shipped
model on ordinary test episodes, credits each answer to its alphabet, and gives the 95% interval over the alphabets.
"""

import argparse
from dataclasses import replace

import pandas as pd
import torch

from fslkit import maml
from fslkit.datasets import omniglot
from fslkit.runs import storage
from fslkit.runs.claims import estimate, published

SETTINGS = ["5w1s", "5w5s", "20w1s", "20w5s"]


@torch.no_grad()
def answers(model, recipe, classes, n_episodes):
    """A row for each query: its alphabet, and whether it was labelled rightly."""
    drawings = classes.examples.flatten(0, 1)
    n_drawings = classes.examples.shape[1]
    numbered = replace(classes, examples=torch.arange(len(drawings)).view(-1, n_drawings))
    episodes = maml.sampler(numbered, recipe).sample(n_episodes, torch.Generator().manual_seed(0))

    rows = []
    for support, labels, query, query_labels in episodes.unbind():
        _, logits = next(model.predict(drawings[support], labels, drawings[query], [recipe.eval_steps], recipe.n_way))
        alphabets = [classes.names[number // n_drawings].split("/")[0] for number in query.tolist()]
        rows += zip(alphabets, (logits.argmax(1) == query_labels).tolist(), strict=True)
    return pd.DataFrame(rows, columns=["alphabet", "right"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", default=SETTINGS)
    parser.add_argument("--classes", type=int, default=4000, help="episodes times ways")
    options = parser.parse_args()

    characters = omniglot.load_characters("omniglot")
    for setting in options.settings:
        model, recipe = maml.restore(*storage.shipped_weights(f"maml/study.{setting}"))
        table = answers(model, recipe, maml.prepare(characters, recipe).test, options.classes // recipe.n_way)
        by_alphabet = table.groupby("alphabet").right
        scores = 100 * by_alphabet.mean()
        accuracy = estimate(scores, weights=by_alphabet.size())
        half_width = accuracy.high - accuracy.mean
        study_error = 100 - published(f"maml.study.{setting}").value
        print(
            f"{setting}: {accuracy.mean:.1f} ± {half_width:.1f} over {len(scores)} alphabets, "
            f"which is {half_width / study_error:.0%} of the study's error; "
            f"from {scores.min():.1f} ({scores.idxmin()}) to {scores.max():.1f} ({scores.idxmax()})"
        )


if __name__ == "__main__":
    main()
