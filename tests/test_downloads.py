"""Downloads and caches, against servers on loopback."""

import errno
import gzip
import hashlib
import http.server
import io
import itertools
import os
import pickle
import re
import socket
import tarfile
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from huggingface_hub import constants as hub_constants
from test_datasets import png, write_zip

from fslkit import _files
from fslkit.datasets import backbones, cifar_fs, digits, downloads, omniglot, sources

CONTENT = bytes(2_500_000)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


def leftovers(folder):
    return [path for path in folder.rglob("*") if path.is_file() or path.name.startswith(".partial")]


@pytest.fixture
def host(serve, no_data, monkeypatch):
    """Serves CONTENT at every path, as the hub does, after the faults that a test lists. Nothing really sleeps.

    A fault is "cut", or a status and its Retry-After.
    """
    host = SimpleNamespace(faults={"HEAD": [], "GET": []}, requests=[], waits=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            host.requests.append(self.command)
            fault = host.faults[self.command].pop(0) if host.faults[self.command] else None
            status, retry_after = fault if isinstance(fault, tuple) else (200, None)
            self.send_response(status)
            self.send_header("Content-Length", str(len(CONTENT) * (status == 200)))
            self.send_header("ETag", SHA256)
            self.send_header("X-Repo-Commit", "a" * 40)
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            if self.command == "GET" and status == 200:
                self.wfile.write(CONTENT[:1000] if fault == "cut" else CONTENT)

        do_HEAD = do_GET

    host.url = serve(Handler)
    monkeypatch.delenv("FSLKIT_OFFLINE")
    monkeypatch.setattr(time, "sleep", host.waits.append)
    return host


@pytest.fixture
def unreachable(monkeypatch):
    """The address of a loopback port that this test holds, and on which nothing listens."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def real_or_glyphs(url, checksum=SHA256):
    def real():
        return sources.download("file", lambda draft: downloads.fetch("it", url, draft, checksum), "Put it there.")

    return sources.real_or_stand_in(real, lambda: "glyphs")


@pytest.mark.parametrize(
    ("faults", "waits"),
    [
        ([(429, "7")], [7]),
        ([(503, "20"), (429, "3")], [20, 3]),
        ([(503, None), (502, None), (503, "soon")], [1, 2, 4]),
    ],
)
def test_a_busy_server_is_asked_again_when_it_says(faults, waits, host, capsys):
    host.faults["GET"] += faults
    assert real_or_glyphs(host.url).read_bytes() == CONTENT
    assert host.waits == waits and f"busy. Trying again in {waits[0]} s" in capsys.readouterr().out


def test_a_server_may_give_its_wait_as_a_date(host, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    host.faults["GET"].append((503, formatdate(2e9 + 90, usegmt=True)))
    assert real_or_glyphs(host.url).exists() and host.waits == [90]


@pytest.mark.parametrize(
    ("faults", "checksum", "message"),
    [
        (["cut"], SHA256, "the connection was cut"),
        ([(404, None)], SHA256, "404"),
        ([(503, "1")] * 5, SHA256, "503"),
        ([(429, "3600")], SHA256, "a wait of 60 minutes"),
        ([], "0" * 64, "checksum is wrong"),
    ],
)
def test_a_failure_with_a_network_is_named_and_gives_no_stand_in(faults, checksum, message, host, no_data):
    host.faults["GET"] += faults
    with pytest.raises(sources.DataUnavailable, match=f"nothing was kept.*{message}.*Put it there.*FSLKIT_OFFLINE=1"):
        real_or_glyphs(host.url, checksum)
    assert not leftovers(no_data) and not host.faults["GET"]


def test_a_server_with_which_tls_fails_was_still_reached(host):
    with pytest.raises(sources.DataUnavailable, match="SSL"):
        real_or_glyphs(host.url.replace("http:", "https:"))


def test_without_a_network_a_stand_in_is_announced_at_once(host, unreachable, capsys):
    assert real_or_glyphs(unreachable) == "glyphs" and not host.waits
    assert re.search("cannot be reached.*\nUSING A STAND-IN", capsys.readouterr().out)


def test_a_download_gives_its_size_and_source_and_then_a_sparing_plain_bar(host, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", itertools.count(step=60).__next__)  # a slow line: a minute for each chunk
    downloads.fetch("the thing", host.url, tmp_path / "big", SHA256)
    first, bar = capsys.readouterr().out.split("\n", 1)
    assert first == f"Downloading the thing (2.5 MB) from {host.url}"
    assert bar.isascii() and "\x1b" not in bar and "100%" in bar and 10 < bar.count("\r") < 25


def move_hub(url, monkeypatch):
    monkeypatch.setattr(hub_constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hub_constants, "ENDPOINT", url)


@pytest.fixture
def hub(host, tmp_path, monkeypatch):
    move_hub(host.url, monkeypatch)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "usual"))
    monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("FSLKIT_CACHE", str(tmp_path / "moved"))
    return host


def test_a_backbone_is_announced_and_downloaded_once_into_fslkit_cache(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FSLKIT_OFFLINE", "1")
    with pytest.raises(sources.NoNetwork, match="without FSLKIT_OFFLINE"):
        backbones._weights_file("timm/tiny")
    assert not hub.requests

    monkeypatch.delenv("FSLKIT_OFFLINE")
    path = Path(backbones._weights_file("timm/tiny"))
    assert path.read_bytes() == CONTENT and path.is_relative_to(tmp_path / "moved")
    printed = capsys.readouterr().out
    assert printed.startswith(f"Downloading the backbone timm/tiny (2.5 MB) from {hub.url}/") and "100%" in printed

    hub.requests.clear()
    assert backbones._weights_file("timm/tiny") == str(path)
    (tmp_path / "moved/huggingface").rename(tmp_path / "usual")
    assert Path(backbones._weights_file("timm/tiny")).is_relative_to(tmp_path / "usual")
    assert not hub.requests and not capsys.readouterr().out


@pytest.mark.parametrize("status", [403, 429, 503])
def test_a_failed_size_query_does_not_stop_a_backbone(status, hub, capsys):
    hub.faults["HEAD"].append((status, None))
    assert Path(backbones._weights_file("timm/tiny")).read_bytes() == CONTENT
    assert "(size unknown)" in capsys.readouterr().out


@pytest.mark.parametrize("status", [429, 503])
def test_a_backbone_waits_for_a_busy_hub(status, hub):
    hub.faults["GET"].append((status, "7"))
    assert Path(backbones._weights_file("timm/tiny")).read_bytes() == CONTENT
    assert len(hub.waits) == 1


@pytest.mark.parametrize(("faults", "message"), [(["cut"] * 20, "connection was cut"), ([(404, None)], "404")])
def test_a_backbone_that_fails_with_a_network_gives_no_stand_in(faults, message, hub):
    hub.faults["GET"] += faults
    with pytest.raises(sources.DataUnavailable, match=f"timm/tiny .*{message}"):
        sources.real_or_stand_in(lambda: backbones._weights_file("timm/tiny"), lambda: "glyphs")


def test_a_hub_that_cannot_be_reached_is_no_network(hub, unreachable, monkeypatch):
    move_hub(unreachable, monkeypatch)
    with pytest.raises(sources.NoNetwork, match="cannot be reached"):
        backbones._weights_file("timm/tiny")
    assert not hub.waits


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FSLKIT_CACHE", str(tmp_path / "moved"))
    return tmp_path / "moved"


def test_fslkit_cache_moves_downloads_and_caches(cache, monkeypatch):
    monkeypatch.delenv("FSLKIT_OFFLINE")
    sources.cached("thing", lambda: torch.ones(2))
    sources.download("file", lambda draft: draft.write_text("content"), "")
    assert (cache / "cache/thing.pt").exists() and sources.find("file") == cache / "file"
    assert _files.user_cache() == cache
    monkeypatch.delenv("FSLKIT_CACHE")
    assert _files.cache_folder() == Path(__file__).parents[1] / "data" and _files.user_cache().name != "moved"


def test_a_read_only_cache_stops_a_download_but_no_computation(cache, monkeypatch, capsys):
    def refuse(path, *args, **options):  # permissions would not do, as root ignores them
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert sources.cached("thing", lambda: torch.ones(2)).tolist() == [1, 1]
    assert re.fullmatch(r"Going on without the cache\. .*Read-only.* FSLKIT_CACHE\.\n", capsys.readouterr().out)
    monkeypatch.delenv("FSLKIT_OFFLINE")
    with pytest.raises(sources.DataUnavailable, match=r"Read-only.* FSLKIT_CACHE\.$"):
        sources.download("file", lambda draft: pytest.fail("it began to download"), "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_not_blamed_on_the_server(host):
    def fetch(draft):
        draft.symlink_to("/dev/full")
        downloads.fetch("it", host.url, draft, SHA256)

    with pytest.raises(sources.DataUnavailable, match="Free some space"):
        sources.download("file", fetch, "")


def test_a_damaged_cache_is_computed_again(no_data):
    sources.cached("thing", lambda: torch.ones(2))
    assert sources.cached("thing", lambda: torch.zeros(2)).all()
    (no_data / "cache" / "thing.pt").write_bytes(b"half")
    assert not sources.cached("thing", lambda: torch.zeros(2)).any()


def test_omniglot_downloads_and_keeps_nothing_of_a_bad_download(server, no_data, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.Omniglot, "download_url_prefix", server.url)
    monkeypatch.setattr(omniglot, "PARTS", dict.fromkeys(omniglot.PARTS, 1))
    with pytest.raises(sources.DataUnavailable, match="nothing was kept.*404"):
        omniglot.load_characters("omniglot")

    sums = {}
    for part in omniglot.PARTS:
        files = {f"{part}/{part[7:]}/c/{i:02}.png": png(i) for i in range(20)}
        sums[part] = hashlib.md5(write_zip(server.folder / f"{part}.zip", files).read_bytes()).hexdigest()
    with pytest.raises(sources.DataUnavailable, match="nothing was kept.*checksum is wrong"):
        omniglot.load_characters("omniglot")
    assert not leftovers(no_data)

    monkeypatch.setattr(torchvision.datasets.Omniglot, "zips_md5", sums)
    assert omniglot.load_characters("omniglot").names == ("background/c", "evaluation/c")
    monkeypatch.setenv("FSLKIT_OFFLINE", "1")
    assert not omniglot.load_characters("auto").stand_in


def test_mnist_is_downloaded_once_and_a_damaged_or_other_file_is_named(server, no_data, monkeypatch):
    labels = [*range(10), *range(10), 7]
    contents = {"images": bytes(16) + bytes(np.repeat(range(21), 784).tolist()), "labels": bytes([0] * 8 + labels)}
    files = {name: contents[name.split("-")[1]] for name in digits._MNIST_MD5}
    for name, content in files.items():
        (server.folder / name).write_bytes(gzip.compress(content))
    packed = [(name, hashlib.md5((server.folder / name).read_bytes()).hexdigest()) for name in files]
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", packed)
    monkeypatch.setattr(digits, "_MNIST_MD5", {name: hashlib.md5(each).hexdigest() for name, each in files.items()})
    monkeypatch.setattr(digits, "_MNIST_URL", f"{server.url}/")

    train, _ = digits.load_mnist()
    assert train.examples.shape == (10, 2, 1, 28, 28) and train.examples[7, :, 0, 0, 0].tolist() == [7, 17]
    monkeypatch.setenv("FSLKIT_OFFLINE", "1")
    kept = no_data / "mnist" / "t10k-labels-idx1-ubyte.gz"
    for wrong in (kept.read_bytes()[:-9], b"text", gzip.compress(contents["labels"][::-1])):
        kept.write_bytes(wrong)
        with pytest.raises(ValueError, match=f"{kept.name} is damaged"):
            digits.load_mnist()


@pytest.fixture
def cifar_archive(server, monkeypatch):
    """A small CIFAR-100 in the official layout, in which an image's red is its class and its green its part."""
    names, cifar = sorted(cifar_fs.CLASSES["val"] + cifar_fs.CLASSES["novel"]), torchvision.datasets.CIFAR100
    files = {"meta": pickle.dumps({"fine_label_names": names})}
    for green, part in enumerate(["train", "test"]):
        rows = np.repeat([[label, green, 0] for label in range(36)], 1024, 1).astype(np.uint8)
        files[part] = pickle.dumps({"data": rows, "fine_labels": list(range(36))})
        monkeypatch.setattr(cifar, f"{part}_list", [[part, hashlib.md5(files[part]).hexdigest()]])
    path = server.folder / cifar.filename
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-100-python/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(cifar, "meta", cifar.meta | {"md5": hashlib.md5(files["meta"]).hexdigest()})
    monkeypatch.setattr(cifar, "tgz_md5", hashlib.md5(path.read_bytes()).hexdigest())
    monkeypatch.setattr(cifar_fs, "_SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    monkeypatch.setattr(cifar_fs, "_URLS", (f"{server.url}/hub.tar.gz", f"{server.url}/{cifar.filename}"))
    return path


@pytest.mark.parametrize("supplied", [False, True])
def test_cifar_100_is_downloaded_or_unpacked(supplied, cifar_archive, no_data, monkeypatch):
    if supplied:
        monkeypatch.setenv("FSLKIT_DATA", str(cifar_archive.parent))
        monkeypatch.setenv("FSLKIT_OFFLINE", "1")
    whole = cifar_archive.read_bytes()
    cifar_archive.write_bytes(whole[:100])
    with pytest.raises((sources.DataUnavailable, ValueError), match="damaged|nothing was kept"):
        cifar_fs.load_cifar_fs("val", 2)
    assert not leftovers(no_data)

    cifar_archive.write_bytes(whole)
    beaver = cifar_fs.load_cifar_fs("val", 2).examples[0]  # second in sorted order, after baby
    assert beaver[:, :, 5, 7].tolist() == [[1, 0, 0], [1, 1, 0]]
    (no_data / "cifar-100-python" / "train").write_bytes(b"another pickle")
    with pytest.raises(ValueError, match="damaged"):
        cifar_fs.load_cifar_fs("val", 2)


@pytest.mark.parametrize("hub_copy", ["same", "altered", "missing"])
def test_cifar_100_comes_from_the_hub_only_if_it_is_the_official_archive(hub_copy, cifar_archive, capsys):
    if hub_copy != "missing":  # with a byte appended it would still unpack
        cifar_archive.with_name("hub.tar.gz").write_bytes(cifar_archive.read_bytes() + b"\0" * (hub_copy == "altered"))
    assert cifar_fs.load_cifar_fs("val", 2).examples.shape == (16, 2, 3, 32, 32)
    hub, original = cifar_fs._URLS
    expected = {"same": [hub], "altered": [hub, original], "missing": [original]}
    assert re.findall(r"Downloading CIFAR-100 .* from (\S+)", capsys.readouterr().out) == expected[hub_copy]


def test_one_cifar_100_server_that_answers_shows_that_there_is_a_network(server, unreachable, monkeypatch):
    for urls in [(server.url + "/gone", unreachable), (unreachable, server.url + "/gone")]:
        monkeypatch.setattr(cifar_fs, "_URLS", urls)
        with pytest.raises(sources.DataUnavailable, match="404"):
            sources.real_or_stand_in(lambda: cifar_fs.load_cifar_fs("val"), lambda: "glyphs")
    monkeypatch.setattr(cifar_fs, "_URLS", (unreachable, unreachable))
    with pytest.raises(sources.NoNetwork):
        cifar_fs.load_cifar_fs("val")


def test_features_are_extracted_once_and_do_not_depend_on_their_batch(no_data):
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    backbone = backbones.from_module("means", network, size=40)
    colours = torch.randint(256, (45, 3), dtype=torch.uint8)
    images = colours[..., None, None].expand(-1, -1, 32, 32)
    first = backbones.extract(backbone, images)
    torch.testing.assert_close(first, colours / 255)
    unloadable = backbone._replace(load=lambda: pytest.fail("the cache was not used"))
    assert torch.equal(backbones.extract(unloadable, images), first)
