"""Builders for the applications. Each takes your own loss and samplers, and returns a problem."""

from jaxcso.problems._average_precision import average_precision
from jaxcso.problems._contrastive import contrastive
from jaxcso.problems._example_weights import example_weights
from jaxcso.problems._grouped import grouped
from jaxcso.problems._information_gain import information_gain
from jaxcso.problems._instrumental_variables import instrumental_variables
from jaxcso.problems._laplace import laplace
from jaxcso.problems._maml import maml
from jaxcso.problems._nested_cvar import nested_cvar
from jaxcso.problems._scores import ScoreCheck
from jaxcso.problems._sinkhorn_dro import sinkhorn_dro

__all__ = [
    "ScoreCheck",
    "average_precision",
    "contrastive",
    "example_weights",
    "grouped",
    "information_gain",
    "instrumental_variables",
    "laplace",
    "maml",
    "nested_cvar",
    "sinkhorn_dro",
]
