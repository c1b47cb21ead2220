"""From a call or a command line to one settings object."""

import difflib
from typing import Any

import uhm
from uhm import require
from uhm_extras.runs import starts, stored
from uhm_extras.settings import AllSettings, all_settings, check_kind, check_name, defaults


def Args(env_id: str | None = None, **given: Any) -> AllSettings:
    """uhm.Args: the set's row and the preset, a parent's or an older run's values, the given."""
    given = uhm.as_json({name: value for name, value in given.items() if value is not None})
    for name in given.keys() - AllSettings.__dataclass_fields__.keys():
        nearest = difflib.get_close_matches(name, AllSettings.__dataclass_fields__, 1, 0)
        raise uhm.InputError(f"there is no setting {name}; the nearest is {nearest[0]}")
    if env_id and "-100m" in env_id:
        problem = f"{env_id} is not one of OGBench's large sets"
        env_id, given = env_id.replace("-100m", ""), given | {"shards": True}
        require("task" in uhm.defaults(env_id, {}), problem)
    values = defaults(env_id, given)
    check_kind(values["env_id"] or "")
    check_name(values["env_id"] or "", likeness=0.85)
    if "init_from" in given:
        values |= starts.inherited(stored.read(given["init_from"]))
    return all_settings(values | stored.older_defaults(given.get("run_dir")) | given)


def parse(words: list[str]) -> AllSettings:
    words = ["--help" if word == "--help-all" else word for word in words]
    given, rest = uhm.parse(words, Args("puzzle-3x3-play"))
    require(not rest, f"{' '.join(rest):.200} is not understood; --help-all lists the flags")
    return Args(**given)
