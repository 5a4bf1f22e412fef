"""moca_images: its streams are the paper's, its rules agree with the package's filter, and an edit is what runs."""

import json

import pytest
import torch
from in_process import Session, make_light
from scipy import stats

from fslkit import moca
from fslkit.datasets import mini_imagenet, streams
from fslkit.plots import streams as stream_plots
from fslkit.plots import videos
from fslkit.runs import checkpoints
from fslkit.runs.run import Run


@pytest.fixture
def light(monkeypatch, tmp_path_factory):
    make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        make_light(patch, tmp_path_factory.getbasetemp() / "cache")
        opened = Session("moca_images", profile="smoke", out=str(tmp_path_factory.mktemp("page"))).method()
    yield opened
    opened["run"].close()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def small_problem(page):
    torch.manual_seed(0)
    pcoc = moca.PCOC(torch.nn.Identity(), n_features=4, n_way=5, noise=1.0).double()
    for weight in pcoc.parameters():
        torch.nn.init.normal_(weight)
    mini = page["data"]["mini"]
    batch = page["draw_streams"](mini, mini.validation, 3, 60, 0.1, seeded())
    return pcoc, (8 * batch.x[..., :4]).double().requires_grad_(), batch


@pytest.mark.parametrize("rule", ["moca", "oracle", "window_5", "window_10", "window_50", "everything"])
def test_each_rule_and_its_gradient_agree_with_the_packages_filter(page, rule):
    pcoc, z, batch = small_problem(page)
    trace = moca.run_filter(pcoc, z, batch.y, 0.1, seeded())
    if rule != "moca":
        n_points = {"oracle": batch.run_length, "everything": 0}.get(rule)
        trace = trace.given(int(rule.removeprefix("window_")) if n_points is None else n_points)
    both = page["classify"](rule, pcoc, z, batch, 0.1), trace.log_probabilities()

    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), [z, *pcoc.parameters()]) for each in both))


@pytest.mark.parametrize("rule", ["moca", "oracle", "window_10"])
def test_no_rule_sees_a_label_before_it_answers(page, rule):
    pcoc, z, batch = small_problem(page)
    relabelled = batch._replace(y=torch.cat([batch.y[:, :30], (batch.y[:, 30:] + 1) % 5], 1))
    before, after = (page["classify"](rule, pcoc, z, each, 0.1) for each in (batch, relabelled))
    assert torch.equal(before[:, :31], after[:, :31])
    assert not torch.allclose(before[:, 31:], after[:, 31:])


def test_the_test_has_styles_and_images_of_its_own(page):
    rainbow = page["data"]["rainbow"]
    splits = rainbow.train, rainbow.validation, rainbow.test
    assert [len(styles) for _, styles in splits] == [40, 6, 10]
    assert len({style for _, styles in splits for style in styles}) == 56
    images = [examples.flatten(0, 1).unique(dim=0) for examples, _ in splits]
    assert len(torch.cat(images).unique(dim=0)) == sum(map(len, images))


def test_a_style_turns_shrinks_and_colours_the_right_digit(page):
    examples = torch.zeros(10, 1, 1, 28, 28, dtype=torch.uint8)
    examples[3, :, :, :2, :2] = 255  # the top left corner
    (image,) = page["rainbow_task"]((examples, [((255, 0, 0), 1, 14)]), torch.tensor([3]), seeded())
    expected = torch.tensor([1.0, 0, 0])[:, None, None].repeat(1, 28, 28)
    expected[:, 20, 7] = 1  # the bottom left of the middle 14 pixels
    assert torch.equal(image, expected)


def test_a_mini_task_keeps_one_class_of_each_super_class_until_the_switch(page):
    names, groups = mini_imagenet.CLASSES["novel"], list(mini_imagenet.SUPER_CLASSES.values())
    mini = page["data"]["mini"]
    class_numbers = torch.arange(20)[:, None, None].expand(20, 3, 1)
    x, y, run_length = mini.draw((class_numbers, mini.test[1]), 5, 2000, 0.05, seeded())

    classes, tasks = x[:, 0].tolist(), (run_length == 0).cumsum(0).tolist()
    assert all(names[each] in groups[label] for each, label in zip(classes, y, strict=True))
    assert len(set(zip(tasks, y.tolist(), classes, strict=True))) == len(set(zip(tasks, y.tolist(), strict=True)))
    assert len(set(classes)) == 20
    assert tasks[-1] == pytest.approx(100, abs=30)


def test_the_super_classes_have_the_sizes_of_the_papers_code():
    groups = mini_imagenet.SUPER_CLASSES.values()
    sizes = [[len(set(group) & set(names)) for group in groups] for names in mini_imagenet.CLASSES.values()]
    assert sizes == [[12, 10, 12, 16, 14], [3, 2, 6, 2, 3], [5, 4, 2, 4, 5]]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        make_light(patch, tmp_path_factory.getbasetemp() / "cache")
        values = dict(dataset="mini", n_steps=1, n_test=3, test_hazards=[0.05])
        return Session("moca_images", out=str(tmp_path_factory.mktemp("finished")), **values).run()


def test_a_short_run_bears_out_the_stored_scores_of_three_seeds(finished):
    rows = json.loads((finished["run"].folder / "run.json").read_text())["claims"]
    for rule in finished["RULES"]:
        assert len(rows[f"moca.mini.{rule}"]["seeds"]) == 3 and "agrees" in rows[f"moca.mini.{rule}"]["protocol"]

    moca_seeds, window_seeds = (rows[f"moca.mini.{rule}"]["seeds"] for rule in ("moca", "window_50"))
    row = finished["results"].set_index("claim").loc["moca.mini.window_50"]
    expected = stats.ttest_rel(window_seeds, moca_seeds).confidence_interval()
    assert (row.difference_low, row.difference_high) == pytest.approx(expected, abs=1e-3)


def test_the_stored_scores_are_those_of_real_mnist(real, tmp_path):
    real("mnist")
    opened = Session("moca_images", profile="saved", dataset="rainbow", n_test=3, out=str(tmp_path))
    rows = opened.run(last=opened.find("def minus_moca"))["shipped_rows"]
    assert [len(row["by_seed"]) for row in rows] == [3] * 6


def test_told_of_no_switch_is_moca_and_told_of_all_is_the_oracle(finished):
    told = finished["supervision"].set_index(["weights", "share_told"]).accuracy
    fresh = {row["rule"]: row["fresh"].mean().item() for row in finished["shipped_rows"]}
    assert told["moca (shipped)", 0] == pytest.approx(fresh["moca"])
    assert told["oracle (shipped)", 1] == pytest.approx(fresh["oracle"])


def test_the_hazard_of_an_untold_point_is_the_share_of_such_points_that_switch(finished):
    run_length = streams.random_run_lengths(200, 500, 0.2, seeded())[:, 1:]
    hazards = finished["hazards_when_told"](0.75, run_length, 0.2, seeded(1))
    is_switch, is_told = run_length == 0, hazards == 1
    assert is_switch[is_told].all() and is_told[is_switch].float().mean() == pytest.approx(0.75, abs=0.01)
    assert hazards[~is_told].unique().item() == pytest.approx(is_switch[~is_told].float().mean().item(), abs=0.003)


def test_mini_keeps_the_weights_that_validation_chose(light, tmp_path):
    opened = Session("moca_images", dataset="mini", rules=["window_5"], n_steps=4, out=str(tmp_path))
    opened.run(last=opened.find("def train_seeds"))
    accuracies, seen = iter([10, 30, 20]), []  # after 1, 2 and 4 steps

    def validation_accuracy(model, *_):
        seen.append(model.pcoc.q.clone())
        return next(accuracies)

    opened.variables["validation_accuracy"] = validation_accuracy
    kept = opened["train"]("mini", "window_5", seed=1).pcoc.q
    assert [torch.equal(kept, each) for each in seen] == [False, True, False]


def test_an_unknown_rule_is_refused_before_any_training(light, tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'window_5"):
        Session("moca_images", profile="smoke", dataset="mini", rules=["moca", "window5"], out=str(tmp_path)).run()
    assert not list(tmp_path.rglob("*.pt"))


def test_the_video_uncovers_one_step_in_each_frame():
    labels, steps = torch.zeros(4, dtype=torch.long), torch.arange(4)
    figure = stream_plots.answers(torch.zeros(4, 1, 28, 28), labels, steps, labels, torch.eye(4))
    frames = videos._decode(videos.step_by_step(figure, n_steps=4))
    row = len(frames[0]) - round(sum(figure.axes[0].bbox.intervaly) / 2)  # through the black images
    widths = [(frame[row].max(1) < 60).sum() for frame in frames]
    assert [round(4 * width / widths[-1]) for width in widths] == [1, 2, 3, 4]


def test_a_run_that_stopped_before_any_validation_is_scored_as_it_stands(light, tmp_path, monkeypatch):
    def trained(folder, **values):
        opened = Session("moca_images", rules=["window_5"], length=5, out=str(tmp_path / folder), **values)
        try:
            return opened.run(last=opened.find("def train_seeds"))
        finally:
            opened["run"].close()

    def two_steps(*arguments, steps=Run.resumable, **parts):
        for step in steps(*arguments, **parts):
            if step == 2:
                raise KeyboardInterrupt
            yield step

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "resumable", two_steps)
        trained("stopped", dataset="omniglot", n_steps=9)
    scored = trained("scored", dataset="omniglot", n_steps=1, resume_from=str(tmp_path / "stopped"))
    assert len(scored["histories"]["omniglot.window_5.0"]) == 2 and len(scored["yours"]) == 1
