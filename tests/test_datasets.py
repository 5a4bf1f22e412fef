import hashlib
import io
import zipfile

import in_process
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fslkit import maml
from fslkit.datasets import (
    balls,
    cifar_fs,
    drawings,
    glyphs,
    images,
    omniglot,
    sources,
    streams,
    study_files,
)
from fslkit.datasets.episodes import EpisodeSampler


def png(shade):
    file = io.BytesIO()
    Image.new("L", (8, 8), shade).save(file, "png")
    return file.getvalue()


def write_zip(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


NUMBERED = images.Classes(torch.arange(120).view(12, 10), tuple(f"{i // 4}/{i}" for i in range(12)), "numbers")


@given(n_way=st.integers(1, 4), n_shot=st.integers(1, 5), n_query=st.integers(1, 5), within=st.booleans())
def test_an_episode_has_distinct_classes_and_no_example_twice(n_way, n_shot, n_query, within):
    sampler = EpisodeSampler(NUMBERED, n_way, n_shot, n_query, within_alphabet=within)
    for episode in sampler.sample(5, torch.Generator().manual_seed(0)).unbind():
        examples = torch.cat([episode.support, episode.query])
        labels = torch.cat([episode.support_labels, episode.query_labels])
        assert len(examples.unique()) == n_way * (n_shot + n_query)
        assert len(set(zip(labels.tolist(), (examples // 10).tolist(), strict=True))) == n_way
        assert len((examples // 10).unique()) == episode.n_way == n_way
        assert not within or len((examples // 40).unique()) == 1


def test_every_example_is_drawn_equally_often(generator):
    counts = EpisodeSampler(NUMBERED, 3, 2, 1).sample(20_000, generator).support.flatten().bincount()
    assert len(counts) == 120 and counts.min() > 870 and counts.max() < 1130  # 1,000, give or take four deviations


@pytest.mark.parametrize(
    ("sizes", "message"), [((3, 8, 3), "need 11 examples .* has 10"), ((13, 1, 1), "n_way=13 .* 12 classes")]
)
def test_an_impossible_episode_is_refused_with_both_counts(sizes, message):
    with pytest.raises(ValueError, match=message):
        EpisodeSampler(NUMBERED, *sizes)


def test_centring_undoes_a_shift_and_a_change_of_size():
    small, large = torch.zeros(2, 1, 1, 56, 56)
    small[..., 4:20, 30:42], large[..., 14:46, 4:28] = 1, 1
    assert (drawings.centre_on_ink(small) - drawings.centre_on_ink(large)).abs().mean() < 0.03
    assert not drawings.centre_on_ink(torch.zeros(1, 1, 28, 28)).any()


def test_archive_and_folder_give_the_same_sorted_classes(tmp_path, no_data):
    files = {"top/b/x/2.png": png(40), "top/b/x/1.png": png(30), "top/a/y/1.PNG": png(10), "top/a/y/2.png": png(20)}
    archive = write_zip(tmp_path / "a.zip", files | {"__MACOSX/top/a/y/._1.png": b"", "top/a/y/Thumbs.db": b""})
    zipfile.ZipFile(archive).extractall(tmp_path / "folder")
    for source in (archive, tmp_path / "folder"):
        classes = images.read_class_files(source, depth=2)
        assert list(classes) == ["a/y", "b/x"]
        assert images.decode(classes, "L", 2)[..., 0, 0, 0].tolist() == [[10, 20], [30, 40]]


def test_a_corrupt_image_is_named(tmp_path, no_data):
    classes = images.read_class_files(write_zip(tmp_path / "a.zip", {"a/1.png": png(0)[:40]}), depth=1)
    with pytest.raises(ValueError, match="a.zip/a/1.png is not a readable image"):
        images.decode(classes, "L", 2)


def test_real_omniglot_splits(real):
    real("omniglot/images_background.zip")
    characters = omniglot.load_characters("omniglot")
    assert characters.examples.shape == (1623, 20, 1, 28, 28) and characters.examples.median() == 1
    alphabets = {}
    for split, sizes in {"study": [1100, 100, 423], "paper": [1100, 100, 423], "alphabets": [827, 137, 659]}.items():
        parts = omniglot.split_characters(characters, split)
        assert [len(part) for part in parts] == sizes and len({name for p in parts for name in p.names}) == 1623
        alphabets[split] = [{name.split("/")[0] for name in part.names} for part in parts]
    assert sum(map(len, alphabets["alphabets"])) == 50 and len(alphabets["paper"][2]) == 50


def test_without_data_auto_announces_a_stand_in_and_a_name_gives_the_remedy(no_data, monkeypatch, capsys):
    monkeypatch.setattr(glyphs, "load_glyphs", in_process._load_glyphs)  # the same, drawn once for all tests
    characters = omniglot.load_characters("auto")
    assert characters.stand_in and characters.examples.shape == (480, 20, 1, 28, 28)
    assert "USING A STAND-IN" in capsys.readouterr().out
    recipe = maml.preset(rotations=True, mirrors=True, n_way=20)
    splits = maml.prepare(characters, recipe)
    assert len(maml.sampler(splits.train, recipe, training=True).examples) == 8 * len(splits.train)
    assert len(maml.sampler(splits.validation, recipe).examples) == len(splits.validation)

    for load, name in [
        (omniglot.load_characters, "omniglot"),
        (cifar_fs.load_cifar_fs, "val"),
        (streams.load_streams, "study"),
    ]:
        with pytest.raises(sources.NoNetwork, match="FSLKIT_OFFLINE forbids .* set FSLKIT_DATA"):
            load(name)


def test_a_wrong_data_folder_is_an_error_and_no_stand_in(monkeypatch, tmp_path):
    monkeypatch.setenv("FSLKIT_DATA", str(tmp_path / "typo"))
    with pytest.raises(FileNotFoundError, match="typo"):
        omniglot.load_characters("auto")


@pytest.mark.parametrize(("cut", "message"), [(None, "should hold 964 characters .* holds 1,"), (50, "damaged")])
def test_a_supplied_archive_is_checked_by_its_content(cut, message, no_data):
    archive = write_zip(no_data / "omniglot/images_background.zip", {"top/a/b/1.png": png(0)})
    archive.write_bytes(archive.read_bytes()[:cut])
    with pytest.raises(ValueError, match=message):
        omniglot.load_characters("auto")


@pytest.mark.parametrize("split", ["base", "val", "novel"])
def test_real_cifar_fs_has_the_listed_classes(split, real):
    assert list(images.read_class_files(real(f"cifar-fs/{split}.zip"), depth=1)) == cifar_fs.CLASSES[split]


def test_a_study_file_is_downloaded_only_with_the_right_checksum(server, no_data, monkeypatch):
    name = streams.FILES[0]
    monkeypatch.setattr(study_files, "URL", server.url)
    torch.save([torch.ones(2)], server.folder / name)
    with pytest.raises(sources.DataUnavailable, match="checksum is wrong"):
        study_files.load(name)
    assert not sources.find(f"moca-study/{name}")
    monkeypatch.setitem(study_files.SHA256, name, hashlib.sha256((server.folder / name).read_bytes()).hexdigest())
    assert study_files.load(name)[0].tolist() == [1, 1]


def test_generated_streams_follow_the_recipe(generator):
    data = streams.load_streams("generated")
    starts = (data.test.run_length == 0).nonzero()[:, 0]
    tasks = data.test.y.tensor_split(starts[1:])
    assert len(tasks) == 100 and all(4 <= len(y) <= 20 and 2 * y.sum() == len(y) for y in tasks)
    assert not set(map(tuple, data.train.x.tolist())) & set(map(tuple, data.test.x.tolist()))
    assert torch.equal(torch.cat([piece.x for piece in streams.study_pieces(data.test)]), data.test.x)
    for _ in range(50):
        piece, whole = (
            streams.random_piece(data.train, 100, 300, generator),
            streams.random_tasks(data.train, 8, 25, generator),
        )
        assert 100 <= len(piece.y) <= 300 and (piece.run_length <= torch.arange(len(piece.y))).all()
        assert 8 <= (whole.run_length == 0).sum() <= 25 and 2 * whole.y.sum() == len(whole.y)


def test_real_stream_is_the_studys_and_is_cut_as_it_cuts(real):
    x, y = torch.load(real("moca-study/euclidean_test.pt"), weights_only=True)
    test = streams.load_streams("auto").test
    assert torch.equal(test.x, x) and torch.equal(test.y, y)
    assert np.cumsum([len(p.y) for p in streams.study_pieces(test)]).tolist() == [
        50,
        150,
        300,
        500,
        750,
        1050,
        1100,
        1150,
    ]


@pytest.mark.parametrize(("row", "radius"), [(2, 0.53), (3, 0.82)])
def test_simulator_reproduces_the_studys_frames(row, radius, real):
    x, y = (part[row] for part in torch.load(real("moca-study/bouncingBalls_test.pt"), weights_only=True))
    gravity = (y[1, 1] - y[0, 1]) / 2
    velocity = y[0] - gravity * x.new_tensor([0, 1.5, 0, 1.5])
    frames = balls.simulate(10 * x[0].view(1, 2, 2), velocity.view(1, 2, 2), x.new_tensor([radius]), gravity[None])
    torch.testing.assert_close(frames[0], x, atol=1e-9, rtol=0)


def test_without_gravity_bounces_keep_the_speed(generator):
    position, velocity, radius, _ = balls.random_starts(200, generator)
    assert ((position[:, 0] - position[:, 1]).norm(dim=1) >= 2 * radius).all()
    moves = 10 * balls.simulate(position, velocity, radius, 0 * radius).diff(dim=1)
    speeds = moves.norm(dim=2)
    assert speeds.max() < 0.5 + 1e-9 and speeds.median(1).values.min() > 0.5 - 1e-9
    assert (moves * moves[:, :1] < 0).flatten(1).any(1).all()


def test_only_the_repaired_simulator_keeps_its_balls_in_the_box(generator):
    start = balls.random_starts(100, generator)
    radius = start[2][:, None, None] / balls.BOX
    plain, repaired = (balls.simulate(*start, repaired=flag) for flag in (False, True))
    assert ((radius <= repaired) & (repaired <= 1 - radius)).all() and plain.max() > 1


def test_collisions_are_the_moves_that_leave_free_flight_under_the_true_gravity(generator):
    start = balls.random_starts(40, generator)
    frames = balls.simulate(*start)
    free_fall = torch.tensor([0, 2.0, 0, 2.0]) * start[3][:, None, None]
    truth = (balls.BOX * frames.diff(n=2, dim=1) - free_fall).abs().amax(2) > 0.002
    assert (balls.collisions(frames.float())[:, 1:] == truth).float().mean() > 0.98
    assert 0.2 < truth.float().mean() < 0.7


def test_a_switching_stream_ties_each_label_to_one_class_until_the_switch(generator):
    examples = torch.cartesian_prod(torch.arange(30), torch.arange(20)).view(30, 20, 2)
    x, y, run_length = streams.switching_classes(examples, 5, 2000, 0.1, generator)
    task = (run_length == 0).cumsum(0)
    assert task[-1] == pytest.approx(200, abs=40)
    for rows in (task == number for number in task.unique()):
        pairs = torch.stack([x[rows, 0], y[rows]], 1).unique(dim=0)
        assert len(pairs) == len(y[rows].unique()) == len(x[rows, 0].unique())
        assert len(x[rows].unique(dim=0)) == rows.sum()


def test_held_out_tasks_are_whole_and_name_their_unseen_points():
    tasks = [(torch.tensor(values)[:, None], torch.zeros(len(values))) for values in ([1, 2], [3], [2, 4], [5, 1])]
    rest, held_out, unseen = streams.hold_out(streams.join(tasks), 2)
    assert rest.x[:, 0].tolist() == [1, 2, 3] and held_out.run_length.tolist() == [0, 1, 0, 1]
    assert unseen.tolist() == [False, True, True, False]
