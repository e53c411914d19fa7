"""The experiments of the papers behind jaxcso. Run one with ``python -m experiments NAME``."""


class StudyError(Exception):
    """An experiment cannot go on, for a reason that the user can mend. The command line prints it in one line."""
