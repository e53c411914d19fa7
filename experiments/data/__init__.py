"""Loaders for the real data sets, one module each; ``docs/data.md`` has their sources and layouts."""

from experiments import StudyError


class DataError(StudyError):
    """A data file is missing, damaged or not the one expected. The message names it and the remedy."""
