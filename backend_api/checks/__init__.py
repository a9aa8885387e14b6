"""Checks of arguments, which give every backend the same errors.

An op's check takes the primitives, the op's arrays and then its settings. It returns a *builder*:
a function of the same arrays that gives the op's record. The builder serves every later call with
the same shapes, dtypes, settings, lengths and positions, so it must not hold on to an array. The
busiest builders call `tuple.__new__`, which takes a third of the time of a record's constructor.
"""

from collections.abc import Callable
from typing import TypeVar

Record = TypeVar("Record")
Builder = Callable[..., Record]
