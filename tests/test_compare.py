import itertools
import json
import re
import shutil
import tarfile
from pathlib import Path

import mistune
import nbformat
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from in_process import Session
from scipy import stats

from fslkit import _files, cli
from fslkit.apply import compare
from fslkit.runs import layout, report
from fslkit.runs.claims import estimate
from fslkit.runs.comparison import line_up

NAME = "maml.study.5w5s@quick"
EPISODES = np.array([60.0, 90.0, 70.0, 80.0])
PLOT = compare._plot


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compare, "_plot", lambda *arguments: None)  # it is the slow part, so few tests draw it


def write_run(root, values=EPISODES, seed=0, *, name=NAME, draw=None, weights=None, record=None, cell=None, **settings):
    """A finished run with one model of its own, a shipped one and a released one."""
    record = {"notebook": "toy", "source": "toy.ipynb", "finished": True, "seed": seed, "data": {}} | (record or {})
    folder = Path(root) / record["notebook"]
    numbers = [None if np.isnan(each) else each for each in estimate(values, weights)]
    row = dict(zip(["measured", "low", "high"], numbers, strict=True)) | {"title": "Accuracy", "unit": "%"}
    claims = {each: {"claim": each} | row for each in (name, name.partition("@")[0], "maml.theirs@released")}
    layout.write_record(folder, record | {"settings": {"seed": seed, "lr": 0.1} | settings, "claims": claims})
    samples = {"claim": name, "draw": draw or f"00{seed}", "value": values, "weight": weights or 1}
    _files.write_csv(folder / "samples.csv", pd.DataFrame(samples))
    if cell:
        cells = [nbformat.v4.new_code_cell(f"seed = {seed}", metadata={"tags": ["parameters"]})]
        nbformat.write(nbformat.v4.new_notebook(cells=[*cells, nbformat.v4.new_code_cell(cell)]), folder / "toy.ipynb")
    return root


def compared(*runs):
    assert cli.main(["compare", *runs, "--out", "table.csv"]) == 0
    return pd.read_csv("table.csv")


def test_a_variant_is_paired_with_the_baseline_seed_by_seed():
    base, gains = np.array([0.0, 5.0, -4.0]), np.array([1.0, 2.0, 4.0])
    runs = [write_run(f"base{seed}", EPISODES + base[seed], seed) for seed in range(3)]
    mine = {"name": "maml.custom.5w5s@quick", "record": {"source": "/home/me/mine.ipynb"}}
    runs += [write_run(f"mine{seed}", EPISODES + base[seed] + gains[seed], seed, **mine) for seed in (2, 0, 1)]
    stock, variant = compared(*runs).itertuples()
    assert (stock.setting, variant.setting, variant.claim) == ("toy.ipynb", "mine.ipynb", "maml.*.5w5s")
    assert (stock.low, stock.high) == pytest.approx(stats.ttest_1samp(75 + base, 0).confidence_interval())
    expected = stats.ttest_rel(base + gains, base).confidence_interval()
    assert (variant.difference_low, variant.difference_high) == pytest.approx(expected)
    assert (variant.seeds, variant.paired, stock.paired) == (3, "3 seeds", "baseline")


def test_one_seed_gives_the_runs_own_interval_and_pairs_its_episodes(capsys):
    gains, weights = np.array([1.0, 2.0, 0.0, 5.0]), [1, 1, 1, 7]
    write_run("a", weights=weights)
    write_run("b", EPISODES + gains, seed=1, draw="000", weights=weights, lr=0.2)
    table = compared("a", "b/toy")
    assert table.lr.tolist() == [0.1, 0.2] and table.low[0] == pytest.approx(estimate(EPISODES, weights).low)
    assert table.loc[1, "difference":"difference_high"].tolist() == pytest.approx(estimate(gains, weights))
    assert table.difference[1] == pytest.approx(3.8) and table.paired[1] == "4 episodes of one seed"
    assert "that run's own" in capsys.readouterr().out


@pytest.mark.parametrize("other", [{"draw": "0"}, {"values": EPISODES[:3]}])
def test_other_episodes_are_not_paired(other):
    table = compared(write_run("a"), write_run("b", lr=0.2, **other))
    assert table.paired[1] == "not paired" and table.difference.isna().all()


def test_the_samples_that_a_run_stores_are_paired_if_the_episodes_are_the_same(monkeypatch):
    monkeypatch.setattr(report, "write", lambda root: None)
    for gain, episodes in [(0, "these"), (2, "these"), (3, "others")]:
        opening = "import fslkit\nrun, plan = fslkit.open_run(globals(), name='toy')"
        claim = f"run.claim('=toy', [60 + plan.gain, 90 + plan.gain], episodes={episodes!r})"
        Session(["gain = 0", opening, claim, "run.finish()"], gain=gain, out=f"run{gain}").run()
    table = compared("run0", "run2", "run3")
    assert table.difference[1] == 2 and table.paired[2] == "not paired"


def test_an_ablation_is_named_by_its_one_change(capsys):
    whole = dict.fromkeys("abcd", True)
    runs = [write_run("whole", **whole), *(write_run(name, **whole | {name: False}) for name in whole)]
    assert compared(*runs).setting.tolist() == ["baseline", "a=False", "b=False", "c=False", "d=False"]
    assert '"baseline" has a=True, b=True, c=True, d=True.' in capsys.readouterr().out


def test_a_diverged_seed_is_named_and_left_out(capsys):
    runs = [write_run(f"a{seed}", EPISODES + seed, seed) for seed in range(3)]
    runs += [write_run(f"b{seed}", EPISODES + gain, seed, lr=9) for seed, gain in enumerate([1, np.nan, 5])]
    table = compared(*runs, write_run("c", EPISODES + np.nan, lr=99))
    assert table.seeds.tolist() == [3, 2, 0] and (table.difference[1], table.paired[1]) == (2, "2 seeds")
    assert 'Seed 1 of "lr=9" diverged' in capsys.readouterr().out


def test_a_sweep_keeps_the_order_of_its_grid():
    folders = [write_run(f"sweep/lr={lr}_seed={seed}", seed=seed, lr=lr) for lr in (2, 10) for seed in (0, 1)]
    _files.write_csv(Path("sweep/sweep.csv"), pd.DataFrame({"folder": [Path(each).name for each in folders]}))
    assert compared("sweep")[["setting", "seeds"]].values.tolist() == [["lr=2", 2], ["lr=10", 2]]


@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [
        ({"cell": "old"}, {"cell": "new", "seed": 1}, ["toy.ipynb (edit 1)", "toy.ipynb (edit 2)"]),
        ({"cell": "same"}, {"cell": "same", "seed": 1}, ["all"]),
        ({}, {"seed": 1, "record": {"edits": "0a"}}, ["toy.ipynb", "toy.ipynb (edit 1)"]),
        ({"record": {"from": "a"}}, {"seed": 1, "record": {"from": "b"}}, ["all"]),
        ({}, {"record": {"from": "a"}}, ["continued=False", "continued=True"]),
        ({}, {"record": {"source": "copies/toy.ipynb"}}, ["toy.ipynb", "copies/toy.ipynb"]),
        ({"record": {"kit": "a"}}, {"record": {"kit": "b"}}, ["kit=a", "kit=b"]),
        ({"record": {"data": {"real": "1"}}}, {"record": {"data": {"made": "2"}}}, ["data=real", "data=made"]),
        (dict.fromkeys("abcd", 1), dict.fromkeys("abcd", 2), ["baseline", "a=2, b=2, c=2, ..."]),
    ],
)
def test_what_sets_a_group_apart(first, second, settings):
    assert compared(write_run("a", **first), write_run("b", **second)).setting.tolist() == settings


def test_an_upgrade_of_a_shipped_notebook_is_no_edit(monkeypatch):
    monkeypatch.setattr(_files, "notebook_names", lambda: ["toy"])
    upgraded = write_run("b", seed=1, cell="new", record={"kit": "upgraded"}, added=1)
    assert compared(write_run("a", cell="old"), upgraded).setting.tolist() == ["all"]


def test_only_its_own_earlier_output_is_replaced(monkeypatch, capsys):
    monkeypatch.setattr(compare, "_plot", lambda _, beside: beside.with_suffix(".pdf").write_text(beside.name))
    command = ["compare", write_run("a"), write_run("b", lr=1), "--out"]
    Path("paper.pdf").write_text("my paper")
    assert cli.main([*command, "paper.csv"]) == 2 and "paper.pdf is in the way" in capsys.readouterr().err
    assert Path("paper.pdf").read_text() == "my paper" and not Path("paper.csv").exists()
    assert [cli.main([*command, name]) for name in ("t.csv", "t.tex", "t.csv")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("first", "second", "lines"),
    [
        ("m.study.5w1s@quick", "m.study.5w5s@quick", "m.study.*w*s m.study.*w*s"),
        ("m.study.5w1s@quick", "m.study.5w1s@full", "m.study.5w1s m.study.5w1s"),
        ("m.study.5w1s@quick", "m.best.60w1s@quick", "m.*.*w*s m.*.*w*s"),
        ("f.a.1s@quick f.a.5s@quick", "f.b.1s@quick f.b.5s@quick", "f.*.1s f.*.5s f.*.1s f.*.5s"),
        ("m.h_0.1@quick m.h_0.5@quick", "m.h_0.2@quick", "m.h_0.1@quick m.h_0.5@quick m.h_0.2@quick"),
        ("m.b.x@quick m.b.x@generated", "m.b.x@generated m.b.x@released n", "m.b.x m.b.x"),
        ("m.b.x m.b.x@released", "m.b.x", "m.b.x m.b.x@released m.b.x"),
        ("m.x@quick m.x m.y", "m.x@quick m.x@edited m.y", "m.x@quick m.x@quick m.x@edited m.x@edited"),
    ],
)
def test_claims_line_up(first, second, lines):
    rows = [(folder, name) for folder, names in enumerate([first, second]) for name in names.split()]
    assert line_up.line_up(pd.DataFrame(rows, columns=["folder", "claim"])).line.tolist() == lines.split()


def test_users_text_stays_text(monkeypatch):
    text = "=a|b *c* <i>$\\x$ 5% & [d](e)\n_f_"
    runs = write_run("a", note="plain"), write_run("b", note=text)
    assert compared(*runs).note[1] == f"'{text}"
    compare.compare_runs(runs, "table.md")
    page = BeautifulSoup(
        mistune.create_markdown(escape=False, plugins=["table"])(Path("table.md").read_text()), "html.parser"
    )
    assert page.select("tbody tr")[1].select("td")[0].text == "note=" + text.replace("\n", " ")
    monkeypatch.setattr(compare, "_plot", PLOT)  # mathtext would refuse \x
    compare.compare_runs(runs, "table.tex")
    escaped = r"note==a\textbar{}b {*}c{*} \textless{}i\textgreater{}\$\textbackslash{}x\$ 5\% \& {[}d](e) \_f\_ &"
    assert escaped in Path("table.tex").read_text()
    assert Path("table.png").read_bytes().startswith(b"\x89PNG") and Path("table.pdf").read_bytes().startswith(b"%PDF")


def write_benchmark():
    """Two methods, two seeds, two data sets and two numbers of shots. Mine wins on CIFAR-FS only, and lacks a cell."""
    for folder, source, gains in [("maml", "toy.ipynb", (0, 0)), ("mine", "proto.ipynb", (-2, 3))]:
        for data, split, gain in zip(["Omniglot", "CIFAR-FS"], ["study", "own"], gains, strict=True):
            for n_shot, seed in itertools.product([1, 5], [0, 1]):
                if (folder, data, n_shot) != ("mine", "CIFAR-FS", 5):
                    record = {"source": source, "data": {data: "1"}}
                    settings = dict(n_way=5, n_shot=n_shot, split=split, dataset=data, test_steps=len(source))
                    values, name = EPISODES + gain + n_shot + seed / 10, f"maml.study.5w{n_shot}s@quick"
                    root = f"{folder}/dataset={data}_{n_shot}_{seed}"
                    write_run(root, values, seed, name=name, record=record, **settings)


def test_a_papers_table_has_methods_as_rows_and_tasks_as_columns():
    write_benchmark()
    table = compare.compare_runs(["MAML=maml", "Proto & Net, k=1=mine"], "table.tex")
    lines = [line for line in Path("table.tex").read_text().splitlines() if "&" in line and line[0] != "%"]
    assert lines == [
        r" & \multicolumn{2}{c}{CIFAR-FS} & \multicolumn{2}{c}{Omniglot} \\",
        r" & 5-way 1-shot (\%) & 5-way 5-shot (\%) & 5-way 1-shot (\%) & 5-way 5-shot (\%) \\",
        r"MAML & $76.05 \pm 0.64$ & $80.05 \pm 0.64$ & $\mathbf{76.05} \pm 0.64$ & $\mathbf{80.05} \pm 0.64$ \\",
        r"Proto \& Net, k=1 & $\mathbf{79.05} \pm 0.64$ & -- & $74.05 \pm 0.64$ & $78.05 \pm 0.64$ \\",
    ]
    differences = table.set_index("setting").difference.dropna().round(6).to_dict()
    assert differences == {  # each from the baseline on its own task
        "Proto & Net, k=1, CIFAR-FS, 5-way 1-shot": 3,
        "Proto & Net, k=1, Omniglot, 5-way 1-shot": -2,
        "Proto & Net, k=1, Omniglot, 5-way 5-shot": -2,
    }


def test_without_names_a_row_holds_nothing_that_follows_from_its_task():
    write_benchmark()
    compare.compare_runs(["maml", "mine"], "t.md")
    rows = Path("t.md").read_text().split("\n\n")[0].splitlines()[2:]
    assert [row.split("|")[1].strip() for row in rows] == [r"toy.ipynb, test\_steps=9", r"proto.ipynb, test\_steps=11"]
    assert len(compared("maml/dataset=Omniglot_1_0", "Mine=mine/dataset=Omniglot_1_0")) == 2  # folders with an =


def test_one_name_never_averages_over_two_settings():
    runs = (
        f"A={write_run('a')}",
        f"A={write_run('b', lr=0.2)}",
        f"A={write_run('c', seed=1)}",
        f"B={write_run('d', lr=3)}",
    )
    assert compared(*runs)[["setting", "seeds"]].values.tolist() == [["A, lr=0.1", 2], ["A, lr=0.2", 1], ["B", 1]]


@pytest.mark.parametrize(("unit", "best"), [("%", "76.00"), ("squared error", "75.00"), ("furlongs", None)])
def test_the_best_follows_the_unit(unit, best):
    for root, gain in [("a", 0), ("b", 1)]:
        folder = Path(write_run(root, EPISODES + gain, lr=gain), "toy")
        record = layout.read_record(folder)
        record["claims"][NAME]["unit"] = unit
        layout.write_record(folder, record)
    compare.compare_runs(["a", "b"], "t.md")
    assert re.findall(r"\*\*(.*?)\*\*", Path("t.md").read_text()) == [best] * bool(best)


def test_runs_of_the_release_are_compared():
    with tarfile.open(Path(__file__).parent / "release/11a07d3/stored.tar.xz") as tar:
        tar.extractall(filter="data")
    shutil.copytree("finished", "wider")
    record = json.loads(Path("wider/moca_sinusoid/run.json").read_text())
    record["settings"]["n_features"] = 8
    layout.write_record(Path("wider/moca_sinusoid"), record)
    table = compared("finished", "wider")
    assert table.n_features.tolist() == [4, 8] and set(table.title) == {"moca.sinusoid.alpaca@smoke"}
    assert table.high[0] == pytest.approx(record["claims"]["moca.sinusoid.alpaca@smoke"]["high"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a nowhere --out t.md", "There is no folder"),
        ("a empty --out t.md", "holds no run"),
        ("a stopped --out t.md", "stopped/toy has not finished"),
        ("a failed --out t.md", "failed/toy has not finished"),
        ("a --out t.md", "two runs or more"),
        ("a a/toy --out t.md", "given twice"),
        ("a twin --out t.md", "the same run twice"),
        ("a other --out t.md", "nothing in common"),
        ("a unlike --out t.md", "nothing in common"),
        ("a damaged --out t.md", "samples.csv is damaged"),
        ("a b --out t.xlsx", "must end in .csv, .md or .tex"),
        ("a b --out a/claims.csv", "would change a run"),
        ("a b --out a/toy/figures/t.md", "would change a run"),
        ("a b --out sweep.md", "sweep.png would change a run"),
        ("a b --out file/t.md", "Cannot write to"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(words, message, capsys):
    write_run("a"), write_run("twin"), write_run("b", lr=1), write_run("damaged", lr=2)
    write_run("stopped", record={"finished": False})
    write_run("other", record={"notebook": "another"})
    write_run("unlike", name="firth.linear@quick", lr=3)
    Path("empty").mkdir()
    for name in ("file", "failed/toy/toy.failed.ipynb", "damaged/toy/samples.csv"):
        _files.write_text(Path(name), "x")
    before = set(Path().rglob("*"))
    assert cli.main(["compare", *words.split()]) == 2
    assert message in capsys.readouterr().err and set(Path().rglob("*")) == before


def write_methods(root, seeds_of_method):
    """A run that scored several methods at 1 and 5 shots, each with several seeds."""
    rows, samples = {}, []
    for (method, seeds), n_shot in itertools.product(seeds_of_method.items(), (1, 5)):
        name, seeds = f"toy.{method}.5w{n_shot}s", [each + n_shot for each in seeds]
        rows[name] = dict(zip(["measured", "low", "high"], estimate(seeds), strict=True))
        rows[name] |= dict(claim=name, title=name, unit="%", data="Toys", seeds=seeds, measure=f"At {n_shot}")
        rows[name]["place"] = dict(method=method, n_way=5, n_shot=n_shot)
        samples.append(pd.DataFrame({"claim": name, "draw": f"draw{n_shot}", "value": EPISODES, "weight": 1}))
    record = dict(notebook="toy", finished=True, seed=0, data={"Toys": ""}, settings={"n_shot": [1, 5]}, claims=rows)
    layout.write_record(Path(root) / "toy", record)
    _files.write_csv(Path(root) / "toy/samples.csv", pd.concat(samples))


def test_one_run_of_several_methods_gets_a_row_for_each_and_pairs_their_seeds(capsys):
    write_methods("both", {"A": [70.0, 75.0, 71.0], "B": [72.0, 78.0, 75.0]})
    write_methods("third", {"C": [60.0, 61.0, 62.0]})
    table = compared("both", "Mine=third").set_index("setting")
    expected = stats.ttest_rel([72, 78, 75], [70, 75, 71]).confidence_interval()
    row = table.loc["B, Toys, 5-way 5-shot"]
    assert (row.difference_low, row.difference_high) == pytest.approx(expected)
    assert (row.seeds, row.interval, row.paired) == (3, "over seeds", "3 seeds")
    heading, _, *lines = capsys.readouterr().out.split("\n\n")[0].splitlines()
    assert re.split(r"\s\s+", heading.strip()) == ["Toys, 5-way 1-shot (%)", "Toys, 5-way 5-shot (%)"]
    assert [line.split()[:2] for line in lines] == [["A", "73.00"], ["B", "*76.00*"], ["Mine", "62.00"]]
