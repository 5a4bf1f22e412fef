"""The three MAML notebooks: the function on the page is what trains and scores, and each parameter acts."""

import copy
import math
from dataclasses import asdict

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from in_process import Session, make_light

from fslkit import maml
from fslkit.datasets import omniglot, sine_tasks
from fslkit.maml import checks
from fslkit.plots import charts, pictures, regression
from fslkit.runs import claims, models, notebooks, parameters, storage
from fslkit.runs.run import Run

SMALL = {
    "maml_sinusoid": dict(n_episodes=2),
    "maml_omniglot": dict(n_way=3, n_shot=1, n_query=2, test_steps=[1], eval_steps=1),
    "maml_results": {},
}
GRADIENTS = "        gradients = torch.func.grad(support_loss)(weights)\n"
BRIEF = dict(n_epochs=1, epoch_length=1, n_episodes=1, n_validation=2, n_test=2, test_steps=[0])


@pytest.fixture(autouse=True)
def light(monkeypatch, tmp_path, tmp_path_factory):
    make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bare(monkeypatch):
    """No figures and no check of the first episode, for the tests that run a notebook many times."""
    for module, names in [(charts, "curves estimates_against"), (pictures, "episode"), (regression, "tasks errors")]:
        for name in names.split():
            monkeypatch.setattr(module, name, lambda *_, **__: None)
    monkeypatch.setattr(Run, "figure", lambda *_, **__: None)
    monkeypatch.setattr(checks, "check_behaviour", lambda *_: True)
    monkeypatch.setattr(checks, "check_derivatives", lambda *_: None)


def clipped(limit):
    return (
        GRADIENTS,
        f"{GRADIENTS}        gradients = {{name: g.clamp(-{limit}, {limit}) for name, g in gradients.items()}}\n",
    )


def scored(name, *edits, profile="smoke", **values):
    """A session that has run as far as its results."""
    session = Session(name, profile=profile, **values)
    for edit in edits:
        session.edit(*edit)
    return session.run(last=session.find('save_table("metrics"'))


def rows(session):
    return session["run"]._record["claims"]


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize(
    ("name", "preset"), [("maml_sinusoid", None), ("maml_omniglot", "study"), ("maml_omniglot", "best")]
)
def test_the_pages_function_is_the_packages_inner_loop(name, preset, first_order, generator, bare):
    session = Session(name, profile="smoke", **SMALL[name]).method()
    if preset:
        stock, batch = maml.build_model(maml.preset(preset, n_way=3, first_order=first_order)), session["example"]
    else:
        stock = maml.MAML(maml.curve_network(), 0.01, first_order=first_order, loss=F.mse_loss)
        batch = sine_tasks.sample(2, 5, generator)
    page = copy.deepcopy(stock).using(session["query_loss"])
    page.loss = F.cross_entropy  # the default: the page has a loss of its own
    found, expected = (maml.MetaGradient(model, 2)(batch)[:2] for model in (page, stock))
    torch.testing.assert_close(found, expected, equal_nan=True)
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (page, stock)))


def test_both_omniglot_notebooks_show_the_same_method():
    first, second = (
        [cell.source for cell in notebooks.cells(notebooks.find(name)) if "method" in cell.tags]
        for name in ("maml_omniglot", "maml_results")
    )
    assert first == second and len(first) == 1


def test_clipping_the_inner_gradient_on_the_page_changes_training_and_scoring_as_sgd_says():
    values = dict(n_episodes=2, n_updates=3)
    plain, edited = scored("maml_sinusoid", **values), scored("maml_sinusoid", clipped(0.5), **values)
    assert plain["your_maml"].digest != edited["your_maml"].digest
    assert plain["your_rival"].digest == edited["your_rival"].digest  # which takes no inner step in training

    def error_by_hand(model, episode):
        network = copy.deepcopy(model.network)
        optimiser = torch.optim.SGD(network.parameters(), 0.01)
        for _ in range(5):
            optimiser.zero_grad()
            F.mse_loss(network(episode.support), episode.support_labels).backward()
            torch.nn.utils.clip_grad_value_(network.parameters(), 0.5)
            optimiser.step()
        return F.mse_loss(network(episode.query), episode.query_labels).item()

    for name, trained in [
        ("custom.steps_5@smoke", edited["your_maml"]),
        ("sinusoid.steps_5@edited", edited["shipped"][0]),
    ]:
        by_hand = [error_by_hand(model, episode) for model in trained.seeds for episode in edited["test"].unbind()]
        row = rows(edited)[f"maml.{name}"]
        assert row["measured"] == pytest.approx(sum(by_hand) / len(by_hand), rel=1e-4)
        assert row["edited"] and row["published"] is None and "with your edit" in trained.label
    assert not any(row["edited"] for row in rows(plain).values())


def test_a_model_that_trains_on_another_loss_is_scored_by_the_squared_error(bare):
    session = scored("maml_sinusoid", ("return F.mse_loss(predictions, y)", "return F.l1_loss(predictions, y)"))
    model = session["your_maml"].model
    errors = [next(model.predict(*each[:3], [1], 0))[1] - each.query_labels for each in session["test"].unbind()]
    expected = torch.stack(errors).square().mean().item()
    assert rows(session)["maml.custom.steps_1@smoke"]["measured"] == pytest.approx(expected, rel=1e-4)


def test_errors_that_diverge_are_named_and_leave_the_figure_readable():
    session = scored("maml_sinusoid", profile="saved", n_shot=1, n_test=100)
    assert "MAML (shipped) diverges" in session["run"]._record["captions"]["figures/error_against_steps.png"]
    assert pd.read_csv(session["run"].folder / "figures/error_against_steps.csv").high.max() <= 10


def test_a_model_of_an_edited_method_is_scored_by_that_method_or_not_at_all():
    session = scored("maml_omniglot", clipped(0), profile="quick", **BRIEF)
    assert list(rows(session)) == ["maml.custom.5w5s@quick", "maml.study.5w5s@edited"]
    assert (session["results"].groupby("model")["loss"].nunique() == 1).all()  # three steps are now as good as none
    session.scratch("run.finish()")

    weights = storage.load_weights(session["run"].folder / "weights/model.pt")
    assert maml.restore(*weights, session["build_model"])[0].method is session["query_loss"]
    with pytest.raises(ValueError, match="edited inner loop"):
        maml.restore(*weights, maml.build_model)
    with pytest.raises(ValueError, match="holds no code"):
        Session("maml_results", profile="smoke", source=str(session["run"].folder)).run()


def test_maml_results_scores_the_shipped_models_with_its_own_page(bare, monkeypatch):
    monkeypatch.setattr(charts, "estimates_by_name", lambda *_, **__: None)
    session = Session("maml_results", profile="smoke")
    session.edit(*clipped(0))
    session.edit("[(5, 1), (5, 5), (20, 1), (20, 5)]", "[(5, 1)]")
    found = rows(session.run(last=session.find('save_table("metrics"')))
    assert all(name.endswith("@edited") for name in found)
    assert found["maml.study.5w1s@edited"]["measured"] < 50 < found["maml.best.5w1s@edited"]["measured"]


def test_an_edit_to_training_alone_is_the_readers_own_and_can_be_examined(bare, monkeypatch):
    monkeypatch.setattr(charts, "estimates_by_name", lambda *_, **__: None)
    edit = "torch.optim.Adam(model.parameters(), plan.outer_lr)", "torch.optim.SGD(model.parameters(), 0.01)"
    session = scored("maml_omniglot", edit, profile="quick", **BRIEF).scratch("run.finish()")
    own, shipped = rows(session).values()
    assert (own["claim"], own["verdict"], own["published"]) == ("maml.custom.5w5s@quick", "not comparable", None)
    assert (shipped["claim"], shipped["published"], shipped["edited"]) == ("maml.study.5w5s", 98.02, False)
    assert "train" in own["reason"] and shipped["verdict"] != "not comparable"

    values = dict(source=str(session["run"].folder), out="examined")
    examined = scored("maml_results", **values).scratch("run.finish()")
    assert list(rows(examined)) == ["maml.custom.5w5s@quick"]
    assert rows(examined)["maml.custom.5w5s@quick"]["measured"] == own["measured"]

    file = session["run"].folder / "weights/model.pt"
    content = storage.load(file)
    storage.save(file, content | {"state": {name: torch.ones_like(value) for name, value in content["state"].items()}})
    with pytest.raises(FileExistsError, match="other data"):
        scored("maml_results", **values)


@pytest.mark.parametrize("form", ["5w1s", "5w5s", "20w1s", "20w5s"])
def test_a_shipped_study_model_is_judged_if_it_had_the_studys_whole_training(form):
    recipe = maml.recipe_of(storage.shipped_weights(f"maml/study.{form}").about)
    departure = claims.departure(claims.published(f"maml.study.{form}"), "Omniglot", recipe.as_claim(0)["settings"])
    assert departure is None if form != "20w5s" else "n_updates is 1904" in departure


@pytest.mark.parametrize("change", [{"n_epochs": 99}, {"rotations": True}, {"eval_steps": 10}, {"n_episodes": 2}])
def test_any_change_to_the_studys_recipe_is_another_protocol(change):
    settings = maml.preset(**change).as_claim(0)["settings"]
    assert claims.departure(claims.published("maml.study.5w5s"), "Omniglot", settings)


def test_another_method_has_no_published_figure():
    assert claims.published("maml.best.5w1s") is None and claims.published("maml.alphabets.runs") is None


TRAINING = {
    "maml_sinusoid": dict(inner_lr=0.02, inner_steps=2, first_order=True, n_points=3, n_hidden=5, outer_lr=0.1)
    | dict(n_episodes=3, n_updates=1, n_seeds=2),
    "maml_omniglot": dict.fromkeys("invert centre rotations mirrors warp within_alphabet prototypes anil".split(), True)
    | dict.fromkeys("first_order learn_rates inductive cosine retrain".split(), True)
    | dict(preset="paper", split="paper", network="pooled", n_shared=1, n_way=2, n_shot=2, n_query=1, inner_lr=0.1)
    | dict(inner_steps=2, eval_steps=2, outer_lr=0.1, n_episodes=1, n_epochs=1, epoch_length=2, n_validation=3),
}
SCORING = {
    "maml_sinusoid": dict(n_shot=2, n_test=3, seed=1),
    "maml_omniglot": dict(dataset="glyphs", test_steps=[2], n_test=2, seed=1),
    "maml_results": dict(dataset="glyphs", n_test=3, seed=1),
}
ELSEWHERE = {  # these say how the work is done, or name files, and have tests of their own
    "maml_sinusoid": {"compiled"},
    "maml_omniglot": {"chunk_size", "bfloat16", "compiled", "colour", "size"},
    "maml_results": {"source"},
}


@pytest.mark.parametrize("name", SMALL)
def test_every_parameter_changes_what_is_stored(name, bare, monkeypatch):
    monkeypatch.setattr(charts, "estimates_by_name", lambda *_, **__: None)
    declared = parameters.declared_in(notebooks.parameters_cell(notebooks.cells(notebooks.find(name))))
    assert set(declared) == {*TRAINING.get(name, {}), *SCORING[name], *ELSEWHERE[name], "profile", "out", "device"}

    def stored(last, **values):
        session = Session(name, profile="smoke", **SMALL[name] | values)
        if name == "maml_results":
            session.edit("for name in names}", "for name in names[:1]}")
        folder = session.run(last=session.find(last))["run"].folder
        session["run"].close()
        weights = [
            models.digest(storage.load_weights(file).state.values()) for file in sorted(folder.glob("weights/*"))
        ]
        return weights + [file.read_text() for file in sorted(folder.glob("*.csv"))]

    for last, changes in [("run.keep(", TRAINING.get(name, {})), ('save_table("metrics"', SCORING[name])]:
        usual = stored(last, out=f"usual {last[:3]}") if changes else None
        assert not changes or usual == stored(last, out=f"again {last[:3]}")
        for key, value in changes.items():
            assert stored(last, out=key, **{key: value}) != usual, key


@pytest.mark.parametrize("name", TRAINING)
def test_saved_refuses_a_training_parameter_or_says_that_it_cannot_act(name):
    for key, value in (TRAINING[name] | {"compiled": True}).items():
        session = Session(name, profile="saved", out=key, **{key: value})
        try:
            session.run(last=session.find("trains nothing"))
        except ValueError as error:
            assert name == "maml_omniglot" and f"{key}={value}" in str(error)
        else:
            (notice,) = session["run"]._record["notices"]
            assert notice.startswith(f"{key}={value} has no effect")


def test_the_set_up_passes_on_the_speed_options_and_names_a_silenced_parameter():
    speed = dict(chunk_size=2, bfloat16=True, compiled=True)
    session = Session("maml_omniglot", anil=True, n_shared=1, **speed)
    assert session.run(last=session.find("speed = "))["speed"] == speed | {"traced": False}
    assert session["run"]._record["notices"][0].startswith("n_shared=1 has no effect")


@pytest.mark.parametrize("name", TRAINING)
def test_quick_never_compiles(name):
    session = Session(name)
    assert not session.run(last=session.find("speed = "))["speed"]["compiled"]


def test_weights_of_photographs_and_of_drawings_from_before_the_field_size_restore():
    for recipe in (maml.Recipe(), maml.Recipe(size=32)):
        stored = {name: value for name, value in asdict(recipe).items() if value is not None}
        assert maml.restore(maml.build_model(recipe).state_dict(), {"recipe": stored})[1] == recipe


def test_a_sine_task_is_one_curve_of_the_papers_family(generator):
    support_x, support_y, x, y = sine_tasks.sample(500, 5, generator)
    # A sin(x - p) = A cos p · sin x - A sin p · cos x
    a, b = torch.linalg.lstsq(torch.cat([x.sin(), -x.cos()], 2), y).solution.split(1, 1)
    torch.testing.assert_close(a * support_x.sin() - b * support_x.cos(), support_y, atol=1e-4, rtol=0)
    for values, (low, high) in [(a.hypot(b), (0.1, 5)), (b.atan2(a), (0, math.pi)), (support_x, (-5, 5))]:
        assert (values.min(), values.max()) == pytest.approx((low, high), abs=0.06)


def test_the_one_shot_runs_pair_each_question_with_its_answer(monkeypatch, real):
    monkeypatch.undo()  # `light` hides the real data
    real("omniglot/all_runs.zip")
    runs = omniglot.load_one_shot_runs()
    assert runs.support.shape == runs.query.shape == (20, 20, 1, 28, 28)
    nearest = torch.cdist(runs.query.flatten(2), runs.support.flatten(2)).argmin(2)
    assert (nearest == runs.query_labels).float().mean() > 0.15  # raw pixels, where chance is 0.05
