"""How the two Omniglot notebooks word and judge an accuracy, and what the MAML notebooks tell the report."""

from dataclasses import fields
from typing import Any

from torch import Tensor

from fslkit import maml
from fslkit.maml import published
from fslkit.protocols import _maml_custom, _wording
from fslkit.protocols._wording import clause, listed, score
from fslkit.runs import verdicts
from fslkit.runs.claims import (
    BETTER,
    INCONCLUSIVE,
    NOT_COMPARABLE,
    PERCENT,
    WORSE,
    Claim,
    Estimate,
    Judgement,
    Samples,
    estimate,
)
from fslkit.runs.summaries import OUTCOMES, Results, Row, Summary, is_own

METHOD = "MAML trains a network's starting weights, so that a few gradient steps on a few examples learn a new task."
ONE_SHOT_RUNS = "Omniglot's one-shot runs"

_ONE_SEED_TOLERANCE = 1.0  # points
_ALPHABETS_SHARE = 0.2  # of the error: how far other test alphabets can move it, by benchmarks/alphabets.py
_AMOUNTS = ("n_episodes", "n_epochs", "epoch_length", "n_validation")  # how much a recipe trains, and not how
_RECIPES = {
    "study": "The study's recipe",
    "paper": "The paper's recipe",
    "best": "The kit's own recipe",
    "alphabets": "The kit's model for look-alike characters",
}
_SIDE_BY_SIDE = {"figures/side_by_side.png": "Every model beside the published figures"}
_SAME_SCORE = 0.5  # points
_NO_CREDIT = "this recipe does as well with no inner step, so it shows nothing about MAML"


def accuracy_claim(
    name: str, about: dict[str, Any], test: maml.Recipe, accuracies: Tensor, data: str, seed: int
) -> Claim:
    """A model, as its weights file describes it, with its accuracies (episode,) on episodes of the form of `test`."""
    preset, recipe = about["preset"], maml.recipe_of(about)
    wording = maml.claim(preset, recipe, test, len(accuracies))
    figure, protocol = wording["published"], wording["protocol"]
    if isinstance(recipe, maml.PhotoRecipe):
        protocol += f"; colour images of {recipe.size} pixels"
    accuracy = estimate(accuracies, unit=PERCENT)
    form = _form(test.n_way, test.n_shot) + ", within one alphabet" * test.within_alphabet
    title = f"{_RECIPES[preset]} at {form}"
    if judgement := _maml_custom.judgement(about):
        figure, title, protocol = None, f"{_maml_custom.TITLE} at {form}", f"your own code on the {protocol}"
    elif figure is None:
        judgement = verdicts.not_comparable("no figure is published for these episodes")
    else:
        tolerance = _ONE_SEED_TOLERANCE if preset == "study" else published.PAPER_HALF_WIDTH[test.n_way, test.n_shot]
        judgement = verdicts.by_interval(figure, accuracy, tolerance)
        if preset == "study":
            judgement = _allowing_for_alphabets(judgement, figure, accuracy)
        judgement = _if_comparable(judgement, preset, recipe, test, falls_short=accuracy.mean < figure - tolerance)
        if preset == "best" and recipe.same_method(maml.preset(preset)):
            judgement = verdicts.explained(judgement, _NO_CREDIT)
        title += ", against the study" if preset == "study" else ", against the paper"
        protocol += f"; tolerance {tolerance:g}"
    samples = Samples(accuracies, (seed, test.split, test.within_alphabet, test.n_way, test.n_shot, test.n_query))
    measure = f"Accuracy at {form}"
    return Claim(name, title, PERCENT, figure, accuracy, judgement, data, protocol, samples=samples, measure=measure)


def runs_claim(name: str, recipe: maml.Recipe, accuracies: Tensor) -> Claim:
    """A model's accuracies (run,) on the one-shot runs of Omniglot's authors, against people's."""
    accuracy = estimate(accuracies, unit=PERCENT)
    judgement = verdicts.explained(
        verdicts.by_interval(published.PEOPLE, accuracy, _ONE_SEED_TOLERANCE),
        "these runs are easier than random episodes of one alphabet, by their choice of characters and of handwriting",
    )
    protocol = (
        f"alphabets recipe; {recipe.n_updates:,} updates on the background alphabets; inductive; interval over the "
        f"{len(accuracies)} runs of 20 trials; one training seed; tolerance {_ONE_SEED_TOLERANCE:g}"
    )
    title = f"{_RECIPES['alphabets']} on 20 one-shot runs, against people"
    samples = Samples(accuracies, ONE_SHOT_RUNS)
    return Claim(name, title, PERCENT, published.PEOPLE, accuracy, judgement, ONE_SHOT_RUNS, protocol, samples=samples)


def _allowing_for_alphabets(judgement: Judgement, figure: float, accuracy: Estimate) -> Judgement:
    """The study tested on whichever alphabets its file system listed last, so a small shortfall refutes nothing."""
    allowance = _ALPHABETS_SHARE * (100 - figure)
    if judgement.verdict != WORSE or accuracy.high < figure - allowance:
        return judgement
    why = f"but the study's test alphabets are unknown, and other ones can move the score by {allowance:.1f} points"
    return verdicts.explained(judgement, why)._replace(verdict=INCONCLUSIVE)


def _if_comparable(
    judgement: Judgement, preset: str, recipe: maml.Recipe, test: maml.Recipe, falls_short: bool
) -> Judgement:
    if preset in ("study", "paper"):
        source = maml.preset(preset, n_way=test.n_way, n_shot=test.n_shot)
        changes = _changes(recipe, source) | _changes(test, source)
        if changes:
            return verdicts.not_comparable(f"it departs from the {preset}'s recipe, with {listed(sorted(changes))}")
    else:  # another method by design, so only its test must be the paper's
        source = maml.preset(preset)
        if test.split != "paper" or test.within_alphabet:
            return verdicts.not_comparable("its test characters are not divided as the paper's are")

    seen, whole = (each.n_updates * each.n_episodes for each in (recipe, source))
    if seen < whole:
        training = f"it trained on {seen:,} of the recipe's {whole:,} episodes"
        if not falls_short:  # so a wide interval is for want of test episodes, and not of training
            return verdicts.explained(judgement, f"and {training}")
        return verdicts.after_shorter_training(judgement, training)
    if preset in ("study", "paper") and (recipe.n_updates, recipe.n_episodes) != (source.n_updates, source.n_episodes):
        return verdicts.not_comparable(f"it trained for longer than the {preset} did, or in other batches")
    return verdicts.explained(judgement, "it rests on one training seed")


def _changes(recipe: maml.Recipe, source: maml.Recipe) -> set[str]:
    names = (field.name for field in fields(recipe) if field.name not in _AMOUNTS)
    return {f"{name}={getattr(recipe, name)}" for name in names if getattr(recipe, name) != getattr(source, name)}


def _form(n_way: int, n_shot: int) -> str:
    return f"{n_way}-way {n_shot}-shot"


def summarise_sinusoid(results: Results) -> Summary:
    """For `maml_sinusoid`."""
    media = {"videos/inner_loop.mp4": "Sine curves: each gradient step bends the curve towards a few points"}
    rows = {n_steps: results.find(f"maml.sinusoid.steps_{n_steps}") for n_steps in published.SINUSOID}
    groups = _wording.by_verdict({str(n_steps): row for n_steps, row in rows.items() if row})
    if not groups:  # the reader's own model, under `full`
        return Summary(METHOD, {}, {}, media)
    *_, last = filter(None, rows.values())
    if list(groups) == [NOT_COMPARABLE]:
        finding = _wording.without_verdict("MAML on sine curves", last)
    else:
        parts = (f"{OUTCOMES[verdict]} after {listed(group)} steps" for verdict, group in groups.items())
        finding = f"The paper's error in fitting a sine curve to five points {'; it '.join(parts)}."
    headlines = results.headlines({last["claim"].partition("@")[0]: "The paper: sine curves, 10 steps"})
    return Summary(METHOD, {"sinusoid": finding.replace("after 1 steps", "after 1 step")}, headlines, media)


def summarise_training(results: Results) -> Summary:
    """For `maml_omniglot`, whose last claim is the shipped model's if it has one."""
    *_, row = results.claims.values()
    subject = f"{row['title'].partition(', against')[0]}{', as you trained it,' * is_own(row['claim'])}"
    if row["verdict"] == NOT_COMPARABLE:
        finding = f"{subject} scores {score(row)}, and gets no verdict: {clause(row['reason'])}."
    else:
        finding = (
            f"{subject} scores {score(row)}, so the published {score(row, 'published')} {OUTCOMES[row['verdict']]}."
        )
    label = row["title"].partition(", ")[0].replace("'s recipe at", ",").replace("'s own recipe at", ",")
    headlines = results.headlines({row["claim"].partition("@")[0]: label})
    media = {
        "figures/episode.png": "The task: learn from the support drawings, and label the queries",
        "figures/accuracy_against_steps.png": "Do more gradient steps help?",
    }
    return Summary(METHOD, {"study": finding}, headlines, media)


def summarise_results(results: Results) -> Summary:
    """For `maml_results`."""
    if any(map(is_own, results.claims)):  # the reader gave a model of their own
        return summarise_training(results)._replace(media=_SIDE_BY_SIDE)
    forms = {f"{n_way}w{n_shot}s": _form(n_way, n_shot) for n_way, n_shot in published.SETTINGS}
    study, best = (
        {form: row for key, form in forms.items() if (row := results.find(f"maml.{name}.{key}"))}
        for name in ("study", "best")
    )

    findings = {"study": _study_finding(study)} if study else {}
    if any(row["verdict"] != NOT_COMPARABLE for row in best.values()):
        findings["paper"] = _paper_finding(best, results)

    labels = {f"maml.study.{key}": f"The study, {form}" for key, form in forms.items()}
    labels["maml.best.20w1s"] = "The kit's prototypes against the paper"
    labels["maml.alphabets.runs"] = "A kit model against people"
    media = _SIDE_BY_SIDE | {"figures/changes_to_the_study.png": "Which single change makes the study learn faster?"}
    return Summary(METHOD, findings, results.headlines(labels), media)


def _study_finding(rows: dict[str, Row]) -> str:
    groups = _wording.by_verdict(rows)
    if list(groups) == [NOT_COMPARABLE]:
        return _wording.without_verdict("The study of MAML on handwriting", next(iter(rows.values())))
    parts = []
    for verdict, group in groups.items():
        why = {
            INCONCLUSIVE: ", where few episodes or other test alphabets could explain a gap",
            NOT_COMPARABLE: ", where our models trained less",
        }
        parts.append(f"{OUTCOMES[verdict]} at {listed(group)}{why.get(verdict, '')}")
    return f"The accuracy that a study of MAML reports on handwritten characters {'; it '.join(parts)}."


def _paper_finding(rows: dict[str, Row], results: Results) -> str:
    n_better = sum(row["verdict"] == BETTER for row in rows.values())
    finding = (
        "The study stays below the MAML paper because its recipe learns slowly and stops early; the kit's own recipe "
        f"clearly beats the paper in {n_better} of {len(rows)} settings"
    )
    without, with_one = (results.mean("prototype_steps", model="best", inner_steps=n) for n in (0, 1))
    if without is not None and with_one is not None and with_one - without < _SAME_SCORE:
        finding += ", but does as well with no gradient step, so that is no credit to MAML"
    return f"{finding}."
