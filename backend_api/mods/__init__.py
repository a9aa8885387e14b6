"""A user's `score_mod` and `mask_mod`, from Python functions to one small program.

`values` records what the functions do, on every call. `lowering` turns each new form of recording
into a `Program`, whose few kinds of step every backend interprets or emits.
"""
