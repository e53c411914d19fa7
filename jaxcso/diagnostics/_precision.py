"""Every figure of a diagnosis is a difference of like numbers, so its programs ask for full precision."""

from collections.abc import Callable

from jaxcso._core.hardware import full_precision
from jaxcso._core.partition import Tree
from jaxcso._tracing.program import Program


def precise_program(function: Callable[[Tree], Tree], example: Tree) -> Program:
    with full_precision():
        return Program(function, example, None)
