"""`firth_features`: the loss on the page is what fits, the search runs, and every parameter acts."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from in_process import Session, make_light
from PIL import Image

from fslkit import firth
from fslkit.firth import stand_in

# Most tests need neither the simulations nor the figures. The tests of the exercises run the whole notebook.
SKIPPED = (
    "# Draw a few classes",
    "geometric_estimates(",
    "def spread_of_difference",
    "def biases",
    "run.slider(",
    "FirthClassifierCV",
    '"gain_against_lambda"',
    '"gain_against_backbone"',
    '"gains_on_dinov2"',
    "def controls_of",
)
SMALL = dict(
    head=["linear", "dc"], n_shot=[2], n_way=[4], n_images=18, n_samples=8, imbalanced=False, dataset="cifar-fs"
)
FLIP = "return cross_entropy + lam * penalty", "return cross_entropy - lam * penalty"


@pytest.fixture(autouse=True)
def light(monkeypatch, tmp_path_factory):
    make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")
    monkeypatch.setattr(stand_in, "N_STEPS", 2)


def fitted(out, edit=None, keep=(), **values):
    session = Session("firth_features", out=str(out), **{"profile": "smoke"} | values)
    if edit:
        session.edit(*edit)
    for index, cell in enumerate(session.cells):
        if not (
            cell.startswith(("show_gains", "for name in HEADS")) or any(text in cell for text in {*SKIPPED} - {*keep})
        ):
            session.run(index, index)
    return session


def record(session):
    return json.loads((session["run"].folder / "run.json").read_text(encoding="utf-8"))


def write_features(path, seed=0, noise=1):
    """Eight classes of twelve examples."""
    labels = np.arange(96) % 8
    np.savez(path, features=np.eye(8)[labels] + noise * np.random.default_rng(seed).random((96, 8)), labels=labels)
    return str(path)


def test_the_pages_loss_and_heads_are_the_packages(tmp_path):
    session = fitted(tmp_path, **SMALL | dict(head=["linear", "mlp", "cosine"], rival="l2", backbone_steps=0))
    logits, labels = torch.randn(5, 3), torch.arange(5) % 3
    assert session["firth_loss"](logits, labels, 0.7) == firth.firth_loss(logits, labels, 0.7)
    assert firth.LogitGradient(session["firth_loss"]).soft_targets(labels[None], torch.ones(1), 3) is not None
    heads = [replace(head, n_epochs=2) for head in (firth.LINEAR, firth.MLP, firth.COSINE)]
    assert [session["head_of"](each) for each in session["experiments"]] == heads


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_flipping_the_sign_gives_every_head_the_fit_at_minus_lam_and_marks_the_rows(tmp_path):
    *_, novel = (write_features(tmp_path / f"{name}.npz", noise=3) for name in ("base", "val", "novel"))
    values = dict(features=novel, n_shot=4, n_samples=8, lam=0.9, rival="step", lr=0.1, n_epochs=20, n_test=6)
    session = fitted(tmp_path / "out", FLIP, **values)
    claims = record(session)["claims"]
    assert all(row["edited"] and row["published"] is None for row in claims.values())

    samples = pd.read_csv(session["run"].folder / "samples.csv")
    assert [each.head for each in session["experiments"]] == ["linear", "mlp", "cosine", "dc", "dc_plain"]
    for each in session["experiments"]:
        draws, starts = session["run"].generator(f"{each} test"), session["run"].generator(f"{each} test heads")
        episodes, lams = each.sample("test", 6, draws), [0, -0.9, 0.9]
        if each.head.startswith("dc"):
            base = firth.base_statistics(each.features.base())
            scores = firth.calibrated_accuracies(episodes, base, lams, 8 * (each.head == "dc"), starts)
        else:
            scores = firth.accuracies(session["head_of"](each), episodes, list(map(firth.Fit, lams)), starts)
        plain, at_minus_lam, at_lam = scores.T
        gains = samples.value[samples.claim == f"firth.{each}@smoke@edited"].tolist()
        assert gains == pytest.approx((at_minus_lam - plain).tolist(), abs=0.01)
        assert not torch.equal(at_minus_lam, at_lam)


def test_an_edit_to_the_fit_takes_the_verdict_away_and_one_to_the_search_leaves_the_shipped_rows(tmp_path):
    values = dict(profile="quick", mini="authors", head="linear", n_shot=1, n_test=2)
    edit = (
        "head = head_of(experiment)\n        return",
        "head = replace(head_of(experiment), n_epochs=3)\n        return",
    )
    session = fitted(tmp_path / "fit", edit, **values)
    claims = record(session)["claims"]
    assert {row["verdict"] for row in claims.values()} == {"not comparable"}
    assert claims["firth.mini.authors.linear.16w1s.accuracy@edited"]["edited"]
    assert set(session["results"].whose) == {"your search, with your edit", "shipped choice, with your edit"}

    claims = record(fitted(tmp_path / "search", ("[1, 0.03, 0.1, 0.3, 3, 10]", "[1, 2]"), **values))["claims"]
    assert claims["firth.mini.authors.linear.16w1s@quick@edited"]["edited"]
    assert claims["firth.mini.authors.linear.16w1s.accuracy"]["verdict"] != "not comparable"


def test_the_defaults_search_and_saved_does_not(tmp_path):
    for profile, expected in {"quick": ["proper", "unit"], "saved": []}.items():
        session = Session("firth_features", profile=profile, out=str(tmp_path / profile))
        session.run(last=session.find("scope = Scope"))
        for text in ("def train_s2m2", "def features_of"):
            session.run(session.find(text), session.find(text))
        session.scratch("def search(experiment): return experiment.kind")
        session.run(session.find("def is_to_search"), session.find("def is_to_search"))
        assert list(session["your_searches"].values()) == expected
        assert list(session["shipped_searches"]) == list(map(str, session["experiments"]))


def test_a_run_chooses_on_validation_classes_and_a_larger_learning_rate_helps_small_features(tmp_path):
    session = fitted(tmp_path, profile="quick", mini="unit", n_validation=6, n_test=6, rival="step", lam=[1, 10])
    (searched,) = session["your_searches"].values()
    best = searched[searched.penalty == "step"].nlargest(1, "mean").iloc[0]
    step = session["results"].set_index(["penalty", "against"]).loc["step", "none"]
    assert step.step == best.step > 1 and step["mean"] != best["mean"]
    assert "while a tuned learning rate gains" in record(session)["summary"]["findings"]["unit"]


def test_saved_tests_the_full_runs_choices_and_trains_nothing(tmp_path):
    session = fitted(tmp_path, profile="saved", dataset="cifar-fs", head=["linear", "cosine"], n_shot=1, n_test=2)
    found, results = record(session), session["results"].query("penalty != 'forced'")
    assert not found["notices"] and not any("@" in name for name in found["claims"])
    assert not (session["run"].folder / "weights").exists()
    stored = session["full_run"].set_index(["experiment", "penalty"]).coefficient
    assert results.coefficient.tolist() == stored[pd.MultiIndex.from_frame(results[["experiment", "penalty"]])].tolist()


def test_on_own_features_it_says_that_the_penalty_did_not_help_and_names_only_the_file(tmp_path):
    values = dict(
        features=write_features(tmp_path / "mine.npz"), head="linear", n_shot=2, rival="step", lam=[300, 1000]
    )
    session = fitted(tmp_path / "out", keep=SKIPPED[-2:], n_validation=20, n_test=20, n_epochs=20, **values)
    found = record(session)
    (sentence,) = found["summary"]["findings"].values()
    cost, step = (found["claims"][f"firth.linear.4w2s.{name}@smoke"]["measured"] for name in ("forced", "step"))
    assert f"Firth's penalty did not help, as even the best λ above 0 loses {-cost:.2f}" in sentence
    assert f"a tuned learning rate gains {step:.2f}" in sentence
    assert "did not help" in found["claims"]["firth.linear.4w2s@smoke"]["title"]
    assert len(pd.read_csv(session["run"].folder / "controls.csv")) == 10
    assert list(found["data"]) == ["the features in mine.npz"]


def test_the_authors_files_get_a_verdict_but_a_gain_needs_a_whole_search(tmp_path):
    labels, folder = np.repeat(np.arange(6), 8), tmp_path / "cifar/WideResNet28_10_S2M2_R"
    folder.mkdir(parents=True)
    for split in ("val", "novel"):
        with h5py.File(folder / f"{split}.hdf5", "w") as file:
            file["all_feats"], file["all_labels"], file["count"] = np.eye(6, dtype=np.float32)[labels], labels, [48]
    values = dict(profile="quick", features=str(folder), head="cosine", n_way=5, n_shot=5, n_test=3, rival="step")
    for n_validation, verdict in [(100, "worse"), (2, "not comparable")]:
        claims = record(fitted(tmp_path / f"out{n_validation}", n_validation=n_validation, **values))["claims"]
        gain, accuracy = (claims[f"firth.cifar-fs.s2m2-r.cosine.5w5s{part}@quick"] for part in ("", ".accuracy"))
        assert (accuracy["published"], round(accuracy["measured"]), accuracy["verdict"]) == (87.43, 100, "better")
        assert (gain["published"], gain["measured"], gain["verdict"]) == (0.06, 0, verdict)


@pytest.mark.parametrize("split", ["base", "val", "novel"])
def test_a_changed_feature_file_is_refused(split, tmp_path):
    for name in ("base", "val", "novel"):
        write_features(tmp_path / f"{name}.npz")
    values = dict(features=str(tmp_path / "novel.npz"), head="dc", n_shot=1, n_samples=4)
    fitted(tmp_path / "out", **values)
    write_features(tmp_path / f"{split}.npz", seed=1)
    with pytest.raises(FileExistsError, match="other data"):
        fitted(tmp_path / "out", **values)


def test_a_folder_of_images_is_scored_and_a_changed_image_is_refused(tmp_path):
    for index in range(12):
        (tmp_path / "photos" / str(index % 4)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 40), (60 * (index % 4), index, 0)).save(tmp_path / f"photos/{index % 4}/{index}.png")
    values = dict(dataset=str(tmp_path / "photos"), head="linear", n_shot=1)
    claim = record(fitted(tmp_path / "out", keep=SKIPPED[:1], **values))["claims"]["firth.linear.2w1s@smoke"]
    assert claim["data"] == "photos through resnet18.a1_in1k at 32 pixels"
    Image.new("RGB", (40, 40), "white").save(tmp_path / "photos/0/0.png")
    with pytest.raises(FileExistsError, match="other data"):
        fitted(tmp_path / "out", **values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (dict(mini="unit", head="mlp"), "it takes linear"),
        (dict(mini="unit", n_way=21), "at most 20"),
        (dict(mini="unit", n_shot=181), "n_shot=181 .* at most 180"),
        (dict(profile="quick", n_way=21), "20 test classes"),
        (dict(n_shot=20), "below n_images=20"),
        (dict(depth=11), "depth=11"),
        (dict(backbone="nosuch"), "no pretrained model 'nosuch'"),
        (dict(features="mine.npz", backbone="s2m2"), "takes the place of images"),
    ],
)
def test_what_cannot_be_run_is_refused_by_the_end_of_the_set_up(values, message, tmp_path):
    session = Session("firth_features", **{"profile": "smoke", "out": str(tmp_path)} | values)
    with pytest.raises(ValueError, match=message):
        session.run(last=session.find("scope = Scope"))


OTHER_VALUES = dict(
    dict(dataset="glyphs", backbone="s2m2", head=["mlp"], n_way=[3], n_shot=[1], imbalanced=True, mini=["unit"]),
    **dict(rival=["confidence"], lam=[5], l2=[7], n_epochs=20, lr=1, batch_size=1, n_samples=100, n_query=3, seed=1),
    **dict(n_validation=3, n_test=3, n_images=9, image_size=48, backbone_steps=3, depth=16, width=1),
)
ON_DC = {"n_samples", "backbone_steps", "depth", "width"}


def test_every_parameter_changes_the_results(tmp_path):
    def outcome(name, **values):
        session = fitted(tmp_path / name, **SMALL | values)
        assert not any(notice.startswith(name) for notice in record(session)["notices"])
        assert {*session["run"].settings} == {*OTHER_VALUES, "profile", "features"}
        return pd.concat([session["results"], *session["your_searches"].values()]).to_csv()

    usual = {head: outcome(f"usual-{head}", head=head) for head in ("linear", "dc")}
    assert outcome("again", head="linear") == usual["linear"]
    for name, value in OTHER_VALUES.items():
        head = "dc" if name in ON_DC else "linear"
        assert outcome(name, **{"head": head, name: value}) != usual[head], name


@pytest.mark.parametrize(
    ("values", "idle"),
    [
        (
            dict(dataset="cifar-fs", head="dc", n_samples=4),
            dict(lr=0.1, l2=5, rival="l2", image_size=64, imbalanced=True),
        ),
        (dict(dataset="glyphs", head="cosine", rival="step"), dict(backbone="s2m2", l2=5, n_samples=5, depth=16)),
        (dict(mini="proper", head="linear"), dict(n_query=3, n_images=30, backbone_steps=5, width=1)),
    ],
)
def test_a_parameter_that_another_one_silences_draws_a_notice(values, idle, tmp_path):
    notices = record(fitted(tmp_path, n_shot=1, n_way=2, **values | idle))["notices"]
    assert {notice.partition("=")[0] for notice in notices} == {*idle}
