"""Libraries that only some requests need."""

import importlib
from typing import Any

from uhm import InputError


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{error}: pip install {str(error.name).split('.')[0]}") from error
