"""Rank policies from one log, with no agent trained: `python eval.py LOG --rank POLICY ...`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import uhm
from uhm import InputError, require
from uhm_extras.agents.ensemble import Ensemble, Estimate, states_valued
from uhm_extras.data import sources
from uhm_extras.reports.pictures import as_text, new_figure
from uhm_extras.reports.tables import markdown
from uhm_extras.runs import stored
from uhm_extras.settings import all_settings


def rank(
    data: Any, policies: Mapping[str, Any], picture: str | Path | None = None, **settings: Any
) -> dict[str, Estimate]:
    """Print the policies' values and ranges, and return them by name, the best first.

    `data` is whatever uhm.train takes. The settings are gamma, seed, time_limit and as_stated.
    """
    unknown = settings.keys() - {"gamma", "seed", "time_limit", "as_stated"}
    require(not unknown, f"rank has no setting {', '.join(unknown)}")
    require(isinstance(policies, Mapping) and policies, "give the policies as a dict, by name")
    args = all_settings(settings)
    figure = picture and new_figure(Path(picture), figsize=(7, 1.2 + 0.4 * len(policies)))
    with uhm.isolated(args.seed):
        dataset = sources.read_steps(args, data, None, args.time_limit)
        usable = {}
        for name, policy in policies.items():
            try:
                usable[name] = stored.usable_policy(policy, dataset.units)
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
    ensemble = Ensemble(dataset, args.seed)
    found = {name: ensemble.estimate(policy, args.gamma) for name, policy in usable.items()}
    ranked = dict(sorted(found.items(), key=lambda item: -item[1].value))

    rows = [["policy", "value", "from", "to", "off the data"]]
    for name, x in ranked.items():
        rows.append(
            [str(name), *(f"{y:.4g}" for y in (x.value, x.low, x.high)), f"{x.unknown:.0%}"]
        )
    print(f"The mean return at a discount of {args.gamma}, over {states_valued(dataset)}:")
    print(markdown(rows))
    if picture:
        draw(ranked, figure, Path(picture))
    return ranked


def draw(ranked: dict[str, Estimate], figure: Any, path: Path) -> None:
    axes = figure.subplots()
    for place, x in enumerate(ranked.values()):
        axes.plot([x.low, x.high], [place, place], "|-", color="C0")
        axes.plot(x.value, place, "o", color="C0")
    axes.set_yticks(range(len(ranked)), [as_text(str(name)) for name in ranked])
    axes.set(xlabel="discounted return, and its range", ylim=(len(ranked) - 0.5, -0.5))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
