"""The reasons for which a run's gradients may not be trusted, and the warning that `run` gives for each."""

CAPS = ("inner_capped", "linear_capped")  # fields of `Info`, which `run` counts over all steps

MESSAGES: dict[str, str] = {
    "inner_capped": (
        "The inner solve reached its cap on steps before its tolerance, so the gradients are less exact than was asked "
        'for. Raise the inner solver\'s steps, or loosen its tolerance. See result.history["inner_residual"].'
    ),
    "linear_capped": (
        "The linear solve reached its cap on steps before its tolerance, so the gradients are less exact than was "
        'asked for. Raise steps, loosen tolerance, or pass a preconditioner. See result.history["linear_residual"].'
    ),
}


def message(name: str) -> str:
    generic = f"The estimator's review of this run raised the doubt {name!r}, so its gradients may be wrong."
    return MESSAGES.get(name, generic)
