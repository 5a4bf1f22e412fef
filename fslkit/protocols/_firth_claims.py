"""How `firth_features` words and judges a gain."""

from typing import NamedTuple

from torch import Tensor

from fslkit.firth import published
from fslkit.protocols._firth_experiments import Experiment
from fslkit.protocols._firth_mini import MiniExperiment, origin_of, published_for
from fslkit.runs import verdicts
from fslkit.runs.claims import (
    BETTER,
    PERCENT,
    POINTS,
    WORSE,
    Claim,
    Estimate,
    Judgement,
    Samples,
    estimate,
)

HEAD_NAMES = {
    "linear": "linear head",
    "mlp": "3-layer head",
    "cosine": "cosine head",
    "dc": "calibrated head",
    "dc_plain": "square-root head",
}
FEATURE_NAMES = {"authors": "authors' extraction", "proper": "proper extraction", "unit": "unit length"}

_OTHER_FIT = "the head was not fitted with the authors' settings"
_ACCURACY_TOLERANCE = 0.25  # points: the published accuracies' own interval
_LEAST_GAIN_TOLERANCE = 0.1  # points, where the published interval is narrower
_SAME_BASELINE = 2.0  # points
_MINI_GAIN_TOLERANCE = 0.3  # points: about the most by which the authors' own ResNet-10 and ResNet-18 gains differ
_BIAS_TOLERANCE = 0.001  # a tenth of the bias of maximum likelihood


def geometric_claim(estimates: Tensor) -> Claim:
    """That Firth's estimates (trial, N) of p = 0.5 have no bias."""
    bias = estimate(estimates.mean(1) - 0.5)
    protocol = (
        f"bias of Firth's estimate of p = 0.5, averaged over N = 1 to {estimates.shape[1]}; interval over "
        f"{len(estimates):,} trials; tolerance {_BIAS_TOLERANCE:g}"
    )
    judgement = verdicts.by_interval(0.0, bias, _BIAS_TOLERANCE)
    if judgement.verdict == BETTER:  # a bias is no better for its sign
        judgement = judgement._replace(verdict=WORSE)
    title = "The bias of Firth's estimate of a coin's chance"
    return Claim("firth.geometric", title, "probability", 0.0, bias, judgement, "simulated", protocol)


class Outcome(NamedTuple):
    """An experiment's paired test accuracies (episode,) without a penalty and with one, and how they were made."""

    experiment: Experiment
    before: Tensor
    after: Tensor
    coefficient: float
    how: str  # the coefficient was chosen
    suffix: str  # of a claim's name
    as_authors: bool  # whether the head was fitted as they did
    is_l2: bool = False


class _Comparison(NamedTuple):
    """What is published for an experiment, and how closely ours can be held to it."""

    result: published.Result | None
    theirs: str  # the features that it was published on
    difference: str  # why only a gain's sign compares, or "" if its size does
    gain_tolerance: float = _LEAST_GAIN_TOLERANCE
    accuracy_tolerance: float = _ACCURACY_TOLERANCE


def claims_of(outcome: Outcome) -> list[Claim]:
    """The penalty's gain, and the plain head's accuracy if one is published."""
    experiment = outcome.experiment
    if not isinstance(experiment, MiniExperiment):
        comparison = _comparison(experiment)
        has_accuracy = comparison.result is not None
    else:
        comparison = _mini_comparison(experiment, outcome)
        has_accuracy = comparison.result is not None and experiment.kind == "authors" and not outcome.is_l2
    return [_gain_claim(outcome, comparison), *[_accuracy_claim(outcome, comparison)] * has_accuracy]


def _comparison(experiment: Experiment) -> _Comparison:
    features = experiment.features
    known = published.results(experiment.head, experiment.n_way, experiment.n_shot) if experiment.balanced else {}
    if not known:
        return _Comparison(None, "", "")
    origin = features.origin if features.origin in known else next(iter(known))
    result, theirs = known[origin], " through ".join(origin)
    if origin == features.origin:
        return _Comparison(result, theirs, "", max(result.half_width, _LEAST_GAIN_TOLERANCE))
    difference = f"the authors' features ({theirs}) come from another network than ours ({features.test.source})"
    return _Comparison(result, theirs, difference)


def _mini_comparison(experiment: MiniExperiment, outcome: Outcome) -> _Comparison:
    """Sizes compare where our plain head is about as accurate as theirs, on the same images."""
    result = published_for(experiment.kind, experiment.head, experiment.n_way, experiment.n_shot, outcome.is_l2)
    theirs = " through ".join(origin_of(experiment.kind))
    if result is None or result.before is None:
        return _Comparison(None, "", "")
    accuracy, difference = outcome.before.mean().item(), ""
    if experiment.kind == "unit":
        difference = f"the authors ran this protocol on {theirs}"
    elif abs(accuracy - result.before) > _SAME_BASELINE:
        difference = f"our plain head scores {accuracy:.1f}% where theirs scores {result.before:.1f}%"
    return _Comparison(result, theirs, difference, _MINI_GAIN_TOLERANCE, _SAME_BASELINE)


def _judge_gain(outcome: Outcome, gain: Estimate, comparison: _Comparison) -> tuple[Judgement, str]:
    """The verdict, and its rule as a part of the protocol."""
    result, difference = comparison.result, comparison.difference
    if result is None:
        return verdicts.not_comparable("no figure is published for these episodes"), ""
    if not outcome.as_authors:
        return verdicts.not_comparable(_OTHER_FIT), ""

    if not difference:
        tolerance = comparison.gain_tolerance
        if outcome.is_l2 or not result.is_gain:  # the paper's point is that these are about zero
            return verdicts.by_interval(result.gain, gain, tolerance), f"; tolerance {tolerance:g}"
        if gain.high < 0:  # a loss confirms no gain, however small
            return verdicts.by_sign(gain), f"; tolerance {tolerance:g}"
        judgement = verdicts.by_size_of_gain(result.gain, gain, tolerance)
        if isinstance(outcome.experiment, MiniExperiment) and judgement.verdict in (BETTER, WORSE):
            judgement = verdicts.explained(judgement, "the backbone is ours, and a gain's size varies with it")
        return judgement, f"; tolerance {tolerance:g}"

    if outcome.is_l2 or not result.is_gain:
        why = f"the paper claims no gain here, and sizes do not compare, since {difference}"
        return verdicts.not_comparable(why), ""
    judgement = verdicts.by_sign(gain)
    if not outcome.coefficient:
        judgement = judgement._replace(reason="The chosen λ is 0, so there is no gain to test.")
    return verdicts.explained(judgement, f"only the sign compares, since {difference}"), "; judged by its sign"


def _gain_claim(outcome: Outcome, comparison: _Comparison) -> Claim:
    experiment, before, after = outcome.experiment, outcome.before, outcome.after
    gain = estimate(after - before)
    judgement, rule = _judge_gain(outcome, gain, comparison)
    part, penalty, symbol = (".l2", "L2", "coefficient") if outcome.is_l2 else ("", "Firth", "λ")
    paired = f"paired gain in points, from {before.mean():.2f}% to {after.mean():.2f}%"
    return Claim(
        name=f"firth.{experiment}{part}{outcome.suffix}",
        title=f"{penalty}'s gain: {_described(experiment)}",
        unit=POINTS,
        published=comparison.result.gain if comparison.result else None,
        measured=gain,
        judgement=judgement,
        data=experiment.features.test.source,
        protocol=f"{paired}; {symbol} = {outcome.coefficient:g}, {outcome.how}; {_episodes(outcome, comparison)}{rule}",
        samples=Samples(after - before, _drawn_from(experiment)),
    )


def _accuracy_claim(outcome: Outcome, comparison: _Comparison) -> Claim:
    experiment, tolerance = outcome.experiment, comparison.accuracy_tolerance
    theirs = comparison.result.before if comparison.result else None
    accuracy = estimate(outcome.before, unit=PERCENT)
    if not outcome.as_authors:
        judgement = verdicts.not_comparable(_OTHER_FIT)
    elif comparison.difference and not isinstance(experiment, MiniExperiment):
        judgement = verdicts.not_comparable(comparison.difference)
    else:
        judgement = verdicts.by_interval(theirs or 0, accuracy, tolerance)
    return Claim(
        name=f"firth.{experiment}.accuracy{outcome.suffix}",
        title=f"Accuracy with no penalty: {_described(experiment)}",
        unit=PERCENT,
        published=theirs,
        measured=accuracy,
        judgement=judgement,
        data=experiment.features.test.source,
        protocol=f"no penalty; {_episodes(outcome, comparison)}; tolerance {tolerance:g}",
        samples=Samples(outcome.before, _drawn_from(experiment)),
    )


def _described(experiment: Experiment) -> str:
    setting = f"{HEAD_NAMES[experiment.head]}, {experiment.n_way}-way {experiment.n_shot}-shot"
    if isinstance(experiment, MiniExperiment):
        return f"{setting}, {FEATURE_NAMES[experiment.kind]}"
    return setting if experiment.balanced else f"{setting}, imbalanced"


def _episodes(outcome: Outcome, comparison: _Comparison) -> str:
    n_examples = outcome.experiment.features.test.examples.shape[1]
    episodes = f"{len(outcome.before):,} test episodes from {n_examples} examples a class"
    return f"{episodes}; published on {comparison.theirs}" if comparison.theirs else episodes


def _drawn_from(experiment: Experiment) -> object:
    return experiment.plan.seed, str(experiment), experiment.plan.n_query
