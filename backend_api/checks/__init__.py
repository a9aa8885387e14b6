"""Checks of arguments, which give every backend the same errors.

An op's check takes the primitives, the op's arrays and then its settings. It returns a *builder*:
a function of the same arrays that gives the op's record. A backend keeps the builder and uses it
for every later call whose arrays have the same shapes and dtypes and whose settings are equal. So
a builder must not hold on to an array, and must itself check whatever an array or a list holds.
"""

from collections.abc import Callable
from typing import TypeVar

Record = TypeVar("Record")
Builder = Callable[..., Record]
