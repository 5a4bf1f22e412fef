"""Score `fslkit predict`, beside some other classifiers of the same features.

    python benchmarks/predict.py                              # all but `backbones`
    python benchmarks/predict.py photographs --split val      # the classes on which the settings were chosen
    python benchmarks/predict.py backbones

drawings     each of Omniglot's 20 evaluation alphabets is a task: its first 20 characters, with 5 of each to label
photographs  CIFAR-FS's 20 test classes in four groups of five, five times over, with 10 of each class to label
kinds        whether five examples, one a class, are taken for photographs when no --backbone is given
files        one task of photographs through the command, with --save and then --model
backbones    accuracy on CIFAR-FS's validation classes, and CPU time

Intervals are 95%, over tasks. An image's features are extracted once and serve many tasks; `files` checks that the
command gives the same answers.
"""

import argparse
import io
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.functional import to_pil_image

from fslkit import FirthClassifierCV, cli, maml
from fslkit.apply.predict import discriminant, encoders, held_out, summary
from fslkit.datasets import backbones, cifar_fs, omniglot, user_images
from fslkit.datasets.images import read_class_files
from fslkit.runs.claims import estimate

CPU = torch.device("cpu")


class Task(NamedTuple):
    support: torch.Tensor
    labels: torch.Tensor
    query: torch.Tensor
    truth: torch.Tensor


def make_task(examples, queries, counts):
    """From (class, example, ...) and (class, query, ...), with the first `counts` examples of each class."""
    support = torch.cat([each[:count] for each, count in zip(examples, counts, strict=True)])
    classes = torch.arange(len(counts))
    labels, truth = classes.repeat_interleave(torch.tensor(counts)), classes.repeat_interleave(queries.shape[1])
    return Task(support, labels, queries.flatten(0, 1), truth)


def percent(hits):
    return 100 * torch.as_tensor(hits).double().mean().item()


def score(task, settings, foreign=None):
    """The figures of one task of features."""
    head = held_out.fit(task.support, task.labels, settings)
    probabilities, rejected = head.predict(task.query)
    figures = {"accuracy": percent(probabilities.argmax(1) == task.truth)}
    figures["mean probability"] = percent(probabilities.amax(1))
    if foreign is not None:
        figures["leave-one-out accuracy"] = percent(head.held_out.argmax(1) == task.labels[head.rows])
        figures["known images rejected"] = percent(rejected)
        figures["foreign images rejected"] = percent(head.predict(foreign)[1])
    return figures


def score_mislabelled(task, settings):
    """File one example of the first class under the second, and see what is pointed out."""
    labels = task.labels.clone()
    labels[0] = 1
    chances, answers = held_out.fit(task.support, labels, settings).held_out.max(1)
    found = summary.suspects(pd.DataFrame({"label": labels, "answer": answers, "probability": chances})).index
    others = len(found.difference([0])) / (len(labels) - 1)
    return {"a misfiled example is named": 100.0 * (0 in found), "sound examples named": 100 * others}


def score_peers(task):
    support, query = F.normalize(task.support), F.normalize(task.query)
    means = torch.stack([support[task.labels == label].mean(0) for label in task.labels.unique()])
    arrays = support.numpy(), task.labels.numpy(), query.numpy()
    firth = FirthClassifierCV(standardise=False, class_weight="balanced").fit(*arrays[:2])
    answers = {
        "nearest class mean": torch.cdist(query, means).argmin(1).numpy(),
        "FirthClassifierCV": firth.predict(arrays[2]),
    }
    return {f"accuracy of {name}": percent(each == task.truth.numpy()) for name, each in answers.items()}


def show(title, results):
    for case, rows in results.items():
        for name, values in pd.DataFrame(rows).items():
            print("{}, {}: {} {:.1f}% ({:.1f} to {:.1f})".format(title, case, name, *estimate(values, unit="%")))


def features_of(images, encoder):
    """(class, image, feature), from uint8 (class, image, 3, 32, 32)."""

    def of_some(part):
        return encoder.features(torch.stack([encoder.read(to_pil_image(image)).pixels for image in part]))

    return torch.stack([torch.cat([of_some(part) for part in each.split(20)]) for each in images])


def photographs(options):
    encoder = encoders.choose(options.backbone, None, [], CPU)
    images = cifar_fs.load_cifar_fs("novel" if options.split == "test" else "val", 75).examples
    features, results = features_of(images, encoder), defaultdict(list)
    for group in torch.arange(len(images) // 5 * 5).split(5):
        for turn in range(5):
            rolled = features.roll(-15 * turn, 1)
            examples, queries = torch.cat([rolled[group, :5], rolled[group, 15:]], 1), rolled[group, 5:15]
            foreign = rolled[~torch.isin(torch.arange(len(images)), group), 5:15].flatten(0, 1)
            unequal = [30 if label == turn else 1 for label in range(5)]
            for case, counts in {"1 example": [1] * 5, "5 examples": [5] * 5, "30 and 1": unequal}.items():
                task = make_task(examples, queries, counts)
                results[case].append(score(task, encoder.settings) | score_peers(task))
            task = make_task(examples, queries, [10] * 5)
            figures = score(task, encoder.settings, foreign) | score_mislabelled(task, encoder.settings)
            results["10 examples"].append(figures)

    show("photographs", results)


def on_white(image):
    """As a product is photographed: the subject takes a sixteenth of a white picture."""
    picture = Image.new("RGB", (200, 200), "white")
    picture.paste(image.resize((50, 50), Image.Resampling.BICUBIC), (75, 75))
    return picture


def kinds(options):
    images = cifar_fs.load_cifar_fs("novel" if options.split == "test" else "val", 25).examples
    tasks = [images[group, index] for group in torch.arange(len(images) // 5 * 5).split(5) for index in range(25)]
    photos = [[to_pil_image(image) for image in task] for task in tasks]
    drawn = [[each[0] for each in characters[:5]] for characters in alphabets(options.split)]
    random = np.random.default_rng(0)
    cases = {
        "photographs": photos,
        "small photographs on white": [[on_white(image) for image in task] for task in photos],
        "drawings": drawn,
        "drawings in shadow": [[in_shadow(image, random) for image in task] for task in drawn],
    }
    for case, tasks in cases.items():
        count = sum(map(user_images.look_like_photographs, tasks))
        print(f"kinds, {case}: {count} of {len(tasks)} tasks take a backbone")


def in_shadow(image, random):
    """On paper whose light falls by 45% in some direction, with a camera's noise."""
    x, y = np.meshgrid(*[np.linspace(0, 1, image.width)] * 2)
    angle = random.uniform(0, 2 * np.pi)
    along = x * np.cos(angle) + y * np.sin(angle)
    light = 1 - 0.45 * (along - along.min()) / np.ptp(along)
    shades = (40 + 190 * np.asarray(image.convert("L"), float) / 255) * light + random.normal(0, 2, light.shape)
    return Image.fromarray(shades.clip(0, 255).astype(np.uint8))


def alphabets(split):
    """For each, up to 20 characters, as lists of PIL images."""
    part, first = ("images_evaluation", 0) if split == "test" else ("images_background", omniglot._N_TRAIN_BY_ALPHABET)
    files = pd.Series(read_class_files(omniglot._locate(part), depth=2)).iloc[first:]
    for _, characters in files.groupby(lambda name: name.partition("/")[0]):
        yield [[Image.open(io.BytesIO(file)) for file in each.values()] for each in characters.iloc[:20]]


@torch.no_grad()
def drawings(options):
    encoder, results, random = encoders.choose(None, None, [], CPU), defaultdict(list), np.random.default_rng(0)

    def read(characters):
        return torch.stack([torch.stack([encoder.read(image).pixels for image in each]) for each in characters])

    def encoded(task):
        encoder.adapt(task.support)
        support, query = encoder.features(torch.cat([task.support, task.query])).tensor_split([len(task.support)])
        return task._replace(support=support, query=query)

    def with_inner_step(task):
        support, query = (maml.in_form(each, encoder.recipe) for each in (task.support, task.query))
        _, logits = next(encoder.model.predict(support, task.labels, query, [1], len(task.labels.unique())))
        return {"accuracy of ProtoMAML's own head and inner step": percent(logits.argmax(1) == task.truth)}

    for characters in alphabets(options.split):
        pixels, n = read(characters), len(characters)
        examples, queries = torch.cat([pixels[:, :5], pixels[:, 10:]], 1), pixels[:, 5:10]
        for case, counts in {"1 example": [1] * n, "5 examples": [5] * n, "15 and 1": [15] + [1] * (n - 1)}.items():
            task = make_task(examples, queries, counts)
            results[case].append(score(encoded(task), encoder.settings) | with_inner_step(task))

        task = encoded(make_task(examples[:10], queries[:10], [10] * 10))
        foreign = encoder.features(queries[10:].flatten(0, 1))
        figures = score(task, encoder.settings, foreign) | score_mislabelled(task, encoder.settings)
        results["10 examples of 10 classes"].append(figures)

        shaded = read([[in_shadow(image, random) for image in each[5:10]] for each in characters])
        figures = score(encoded(make_task(examples, shaded, [1] * n)), encoder.settings)
        results["1 example, labelling in shadow"].append(figures)
    show("drawings", results)


def files(options):
    images = cifar_fs.load_cifar_fs("novel" if options.split == "test" else "val", 20).examples[:5]
    encoder = encoders.choose(options.backbone, None, [], CPU)
    features = features_of(images, encoder)
    task = make_task(features, features[:, 10:], [10] * 5)
    expected = held_out.fit(task.support, task.labels, encoder.settings).predict(task.query)[0].amax(1)
    with tempfile.TemporaryDirectory() as scratch:
        for label, index in np.ndindex(5, 20):
            path = Path(scratch, "support" if index < 10 else "new", str(label), f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            to_pil_image(images[label, index]).save(path)
        kept, tables = f"{scratch}/kept.pt", []
        first = ["--support", f"{scratch}/support", "--backbone", options.backbone, "--save", kept]
        for arguments in (first, ["--model", kept]):
            cli.main(["predict", *arguments, "--reject", "--out", f"{scratch}/labels.csv", f"{scratch}/new"])
            tables.append(pd.read_csv(f"{scratch}/labels.csv"))
        print(f"files: --model gives the same table: {tables[0].equals(tables[1])}")
        print(f"files: it takes {Path(kept).stat().st_size / 1e6:.2f} MB")
    print(f"files: probabilities are within {np.abs(tables[0].probability - expected.numpy()).max():.4f} of the above")


@torch.no_grad()
def compare_backbones(options):
    images = cifar_fs.load_cifar_fs("val", 20).examples
    for name in encoders.BACKBONES:
        encoder, generator = encoders.choose(name, None, [], CPU), torch.Generator().manual_seed(0)
        features, results = features_of(images, encoder), defaultdict(list)
        for _ in range(200):
            chosen = features[torch.randperm(16, generator=generator)[:5]][:, torch.randperm(20, generator=generator)]
            for n_shot in (1, 5):
                task = make_task(chosen, chosen[:, 10:], [n_shot] * 5)
                fitted = discriminant.fit(task.support, task.labels, encoder.settings)
                answers = fitted.scores(fitted.embed(task.query)).argmax(1)
                results[f"{n_shot}-shot"].append({"accuracy": percent(answers == task.truth)})
        show(name, results)

        network = encoder.model.network.eval()
        batch = torch.rand(20, *encoder.model.preprocessing["input_size"]).contiguous(memory_format=torch.channels_last)
        network(batch[:2])
        start = time.process_time()
        network(batch)
        print(f"{name}: {len(batch) / (time.process_time() - start):.1f} images a CPU second", flush=True)


if __name__ == "__main__":
    parts = dict(drawings=drawings, photographs=photographs, kinds=kinds, files=files, backbones=compare_backbones)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts)[:-1], help=", ".join(parts))
    parser.add_argument("--split", choices=["test", "val"], default="test")
    parser.add_argument("--backbone", default=backbones.DEFAULT)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)
