"""Suites for the GPU backends, a module each, with `SUITES` and the peers' `PACKAGES`."""
