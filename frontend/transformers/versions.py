"""Refuses a transformers whose insides are not those that this package reads."""

import re

import transformers

LEAST, FIRST_UNKNOWN = (5, 27), (6, 0)
REQUIREMENT = "transformers>={}.{},<{}".format(*LEAST, FIRST_UNKNOWN[0])

if not LEAST <= tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < FIRST_UNKNOWN:
    raise ImportError(
        f"anyattn.transformers doesn't work with transformers {transformers.__version__}; "
        f'pip install "{REQUIREMENT}"'
    )
