"""A small package with two bugs, for code_fixer.py to mend."""

from .averages import mean, median

__all__ = ["mean", "median"]
