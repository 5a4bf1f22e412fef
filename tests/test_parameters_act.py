"""Every parameter of every notebook changes what the run stores, or draws a notice that it cannot."""

import importlib
from contextlib import suppress

import pytest
from in_process import Session, make_light

from fslkit import _files
from fslkit.datasets import sources
from fslkit.protocols import moca_classification
from fslkit.runs import notebooks, parameters
from fslkit.runs.opening import Plan
from fslkit.runs.parameters import ParameterError
from fslkit.runs.run import Run

# The values that every run of a notebook starts from, to keep it short.
SMALL = {
    "maml_omniglot": dict(n_way=3, n_shot=1, n_query=2),
    "moca_classification": dict(hazard=[0.1], window=[3]),
    "firth_features": dict(head=["linear", "dc"], n_shot=[2], n_way=[4], n_images=18, n_samples=8, imbalanced=False),
}
OTHER_VALUES = {
    "start_here": dict(hazard=0.3, lam=2),
    "maml_sinusoid": dict(
        dict(n_shot=2, inner_lr=0.02, inner_steps=2, first_order=True, n_points=3, n_hidden=5, outer_lr=0.1),
        **dict(n_episodes=2, n_updates=1, n_seeds=2, n_test=3),
    ),
    "maml_omniglot": dict(
        dict.fromkeys("invert centre rotations mirrors warp within_alphabet prototypes anil first_order".split(), True),
        **dict.fromkeys("learn_rates inductive cosine retrain".split(), True),
        **dict(dataset="glyphs", preset="paper", split="paper", network="pooled", n_shared=1, test_steps=[2]),
        **dict(n_way=2, n_shot=2, n_query=1, inner_lr=0.1, inner_steps=2, eval_steps=2, outer_lr=0.1),
        **dict(n_episodes=1, n_epochs=1, epoch_length=2, n_validation=3, n_test=2),
    ),
    "maml_results": dict(dataset="glyphs", n_test=3),
    "moca_sinusoid": dict(
        dict(hazard=0.3, learn_hazard=True, test_hazards=[0.3], window=[2], n_features=2),
        **dict(batch_size=3, length=5, lr=0.1, n_steps=1, n_test=3),
    ),
    "moca_classification": dict(
        dict(dataset="omniglot", hazard=[0.3], window=[2], n_seeds=2, n_steps=1),
        **dict(lr=0.1, drop_at=0.5, longest=120, n_repeats=3),
    ),
    "moca_bouncing_balls": dict(
        dict(repaired=True, output="tanh", hazard=0.3, n_seeds=2, n_steps=1, n_frames=5),
        **dict(lr=0.1, drop_at=0.5, batch_size=2, best_steps=1, n_repeats=2),
    ),
    "firth_features": dict(
        dict(dataset="glyphs", backbone="s2m2", head=["mlp"], n_way=[3], n_shot=[1], imbalanced=True),
        **dict(rival=["confidence"], lam=[5], l2=[7], n_epochs=200, lr=1, batch_size=1, n_samples=100, n_query=3),
        **dict(n_validation=3, n_test=3, n_images=9, image_size=48, backbone_steps=3, depth=16, width=1, mini=["unit"]),
    ),
}
# These say where and how the work is done, or name a file, and have tests of their own.
ELSEWHERE = {
    "maml_sinusoid": {"compiled"},
    "maml_omniglot": {"chunk_size", "bfloat16", "compiled", "colour", "size"},
    "maml_results": {"source"},
    "moca_bouncing_balls": {"dataset"},
    "firth_features": {"features"},
}
# These also shape what is scored, and Firth's heads are always fitted afresh.
ACT_WHEN_SAVED = {
    "start_here": {"hazard", "lam"},
    "maml_sinusoid": {"n_shot", "n_test"},
    "maml_omniglot": {"dataset", "n_test", "test_steps"},
    "maml_results": {"dataset", "n_test"},
    "moca_sinusoid": {"hazard", "test_hazards", "window", "n_test"},
    "moca_classification": {"dataset", "n_repeats"},
    "moca_bouncing_balls": {"repaired", "n_repeats"},
    "firth_features": set(OTHER_VALUES["firth_features"]),
}
CASES = [(name, key) for name, values in OTHER_VALUES.items() for key in [*values, "seed"]]
_usual_outputs = {}


class Differs(Exception):
    pass


def protocol(name):
    return importlib.import_module(f"fslkit.protocols.{name}").PROTOCOL


def outputs(name, values, out, monkeypatch, usual=None):
    """The weights and tables that a run stores, in order. It stops at the first that differs from the usual."""
    found = []

    def note(*content):
        found.append(content)
        if usual is not None and found != usual[: len(found)]:
            raise Differs

    save_weights, save_table = Run.save_weights, Run.save_table

    def weights(run, name, model, **about):
        note(name, sources.fingerprint(*model.state_dict().values()))
        return save_weights(run, name, model, **about)

    def table(run, name, table):
        note(name, table.to_csv())
        save_table(run, name, table)

    with monkeypatch.context() as patch, suppress(Differs):
        patch.setattr(Run, "save_weights", weights)
        patch.setattr(Run, "save_table", table)
        Session(name, profile="smoke", out=str(out), **SMALL.get(name, {}) | values).run()
    return found


@pytest.fixture(autouse=True)
def light(monkeypatch, tmp_path_factory):
    make_light(monkeypatch, tmp_path_factory.getbasetemp() / "cache")


@pytest.mark.parametrize("name", _files.notebook_names())
def test_a_notebook_and_its_protocol_and_these_tests_have_the_same_parameters(name):
    defaults = {key: parameter.default for key, parameter in protocol(name).parameters.items()}
    assert parameters.defaults(notebooks.find(name)) == defaults
    assert set(defaults) == {*OTHER_VALUES[name], *ELSEWHERE.get(name, []), *parameters.COMMON}


@pytest.mark.parametrize(("name", "key"), CASES)
def test_a_parameter_changes_what_is_stored(name, key, tmp_path, monkeypatch):
    if name not in _usual_outputs:
        _usual_outputs[name] = outputs(name, {}, tmp_path / "usual", monkeypatch)
    usual = _usual_outputs[name]
    assert outputs(name, {key: OTHER_VALUES[name].get(key, 1)}, tmp_path / "other", monkeypatch, usual) != usual


def test_the_same_values_store_the_same_so_a_difference_means_something(tmp_path, monkeypatch):
    first, second = (outputs("moca_sinusoid", {}, tmp_path / name, monkeypatch) for name in "ab")
    assert first == second and len(first) == 4


@pytest.mark.parametrize(("name", "key"), [case for case in CASES if case[1] not in {"seed", *ACT_WHEN_SAVED[case[0]]}])
def test_saved_says_that_a_training_parameter_cannot_act(name, key, tmp_path):
    namespace = {"profile": "saved", "out": str(tmp_path), key: OTHER_VALUES[name][key]}
    if key == "n_shot":
        namespace[key] = 3  # no model of that many is shipped
    try:
        run, *_ = protocol(name).open_run(namespace)
    except ParameterError as error:
        assert name == "maml_omniglot" and f"{key}={namespace[key]}" in str(error)
    else:
        (notice,) = run._record["notices"]
        assert notice.startswith(f"{key}=") and "has no effect" in notice


@pytest.mark.parametrize(
    ("name", "values", "key"),
    [
        ("start_here", dict(profile="full"), "profile"),
        ("maml_omniglot", dict(anil=True, n_shared=1), "n_shared"),
        ("maml_omniglot", dict(profile="saved", compiled=True), "compiled"),
        ("moca_classification", dict(dataset="omniglot", hazard=0.3), "hazard"),
        ("moca_bouncing_balls", dict(repaired=True, dataset="generated"), "dataset"),
        ("firth_features", dict(depth=16), "depth"),
        ("firth_features", dict(head="dc", lr=0.1), "lr"),
        ("firth_features", dict(head="linear", n_samples=5), "n_samples"),
        ("firth_features", dict(head="cosine", image_size=64), "image_size"),
        ("firth_features", dict(head="linear", backbone_steps=5), "backbone_steps"),
        ("firth_features", dict(rival="confidence", l2=5), "l2"),
        ("firth_features", dict(dataset="glyphs", backbone="s2m2"), "backbone"),
    ],
)
def test_a_parameter_that_another_one_silences_draws_a_notice(name, values, key, tmp_path, capsys):
    protocol(name).open_run(values | {"out": str(tmp_path)})
    (notice,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Note: "))
    assert notice.startswith(f"Note: {key}=")


def test_quick_trains_the_windows_that_the_reader_sets():
    usual, changed = (
        Plan(profile="quick", on_images=False, hazard=[0.1], window=each) for each in ([3, 5, 10, 50], [2])
    )
    assert set(moca_classification.rules_to_train(changed)) - set(moca_classification.rules_to_train(usual)) == {
        "window_2"
    }


def test_the_speed_options_reach_the_meta_gradient(tmp_path):
    values = dict(chunk_size=2, bfloat16=True, compiled=True)
    session = Session("maml_omniglot", profile="smoke", out=str(tmp_path), **values)
    assert session.run(last=session.find("open_run"))["plan"].speed == values
