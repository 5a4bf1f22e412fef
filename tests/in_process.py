"""Run a notebook's cells in this process, as a reader in JupyterLab would: one by one, again, and with edits."""

import functools
from dataclasses import replace

import torch
from matplotlib.figure import Figure

from fslkit.datasets import backbones, cifar_fs, glyphs, omniglot, streams
from fslkit.datasets.images import Classes
from fslkit.plots import videos
from fslkit.runs import display, kernel, notebooks


class Session:
    """`name` is one of the kit's notebooks or a list of cells, of which the first holds the parameters."""

    def __init__(self, name, **values):
        if isinstance(name, str):
            cells = notebooks.cells(notebooks.find(name))[1:]  # the first is Colab's, and needs IPython
            self.cells, self.tags = [cell.source for cell in cells], [cell.tags for cell in cells]
        else:
            self.cells, self.tags = list(name), [[] for _ in name]
        self.injected = "# Parameters\n" + "".join(f"{name} = {value!r}\n" for name, value in values.items())
        self.variables = {"__name__": "__main__", kernel.HISTORY: [], "display": lambda *_: None}

    def __getitem__(self, name):
        return self.variables[name]

    def find(self, text):
        (index,) = (index for index, cell in enumerate(self.cells) if text in cell)
        return index

    def edit(self, old, new):
        index = self.find(old)
        self.cells[index] = self.cells[index].replace(old, new)
        return index

    def run(self, first=0, last=None):
        for index in range(first, len(self.cells) if last is None else last + 1):
            self.scratch(self.cells[index])
            if index == 0:
                self.scratch(self.injected)  # as papermill does
        return self

    def method(self):
        """Run as far as the last cell that is tagged `method`."""
        return self.run(last=max(index for index, tags in enumerate(self.tags) if "method" in tags))

    def scratch(self, cell):
        self.variables[kernel.HISTORY].append(cell)
        exec(compile(cell, "<cell>", "exec"), self.variables)
        return self


_load_glyphs = functools.cache(glyphs.load_glyphs)
_generate_streams = streams.generate_streams


@functools.cache
def _short_streams(seed):
    whole = _generate_streams(torch.Generator().manual_seed(seed))
    return whole._replace(train=whole.train.piece(0, 900), test=whole.test.piece(0, 100))


def _coloured_noise(split, n_images=600):
    names = cifar_fs.CLASSES[split]
    generator = torch.Generator().manual_seed(len(names))
    pattern, noise = (torch.rand(len(names), count, 3, 32, 32, generator=generator) for count in (1, n_images))
    return Classes((30 * pattern + 220 * noise).byte(), tuple(names), "CIFAR-FS")


def _small_backbone(*_):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.AdaptiveMaxPool2d(6), torch.nn.Conv2d(3, 1, 1), torch.nn.Flatten())


def make_light(monkeypatch, cache):
    """Small data in place of every download, and no rendering."""
    monkeypatch.setenv("FSLKIT_CACHE", str(cache))
    monkeypatch.delenv("FSLKIT_DATA", raising=False)
    monkeypatch.setattr(glyphs, "load_glyphs", _load_glyphs)
    monkeypatch.setattr(omniglot, "_load_omniglot", lambda: _mirrored(_load_glyphs()))
    monkeypatch.setattr(streams, "generate_streams", lambda generator: _short_streams(generator.initial_seed()))
    monkeypatch.setattr(cifar_fs, "load_cifar_fs", _coloured_noise)
    monkeypatch.setattr(backbones, "_pretrained", _small_backbone)
    draw_nothing(monkeypatch)


def draw_nothing(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: None)
    monkeypatch.setattr(videos, "balls", lambda *_, **__: b"")
    monkeypatch.setattr(videos, "band", lambda *_, **__: b"")
    monkeypatch.setattr(videos, "of_figures", lambda *_, **__: b"")
    monkeypatch.setattr(videos, "step_by_step", lambda *_, **__: b"")
    monkeypatch.setattr(display, "video", lambda *_: None)


def _mirrored(classes):
    return replace(classes, examples=classes.examples.flip(-1), source="Omniglot", stand_in=False)
