"""Spares a step the work that only a row of the history needs. An inner residual costs a whole gradient."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend import core

from jaxcso._core import hardware, trees
from jaxcso._core.partition import Tree
from jaxcso._tracing.traced import Traced

_REPORTS = ("inner_residual", "linear_residual", "extras")


def reporting_when_due(step: Traced) -> Callable[[Tree, jax.Array], Tree]:
    """`step`, which gives (carry, info), with a second argument that says whether to compute the reports or zeros."""
    carry, info = jax.tree.map(lambda _: False, step.shapes)
    marks = {name: jax.tree.map(lambda _: True, getattr(info, name)) for name in _REPORTS}
    is_report = jax.tree.leaves((carry, dataclasses.replace(info, **marks)))
    jaxpr = step.closed.jaxpr
    reports = [atom for atom, marked in zip(jaxpr.outvars, is_report, strict=True) if marked]
    others = [atom for atom, marked in zip(jaxpr.outvars, is_report, strict=True) if not marked]
    always = _equations_behind(others, jaxpr.eqns)
    taken = set(map(id, always))
    when_due = _equations_behind(reports, [equation for equation in jaxpr.eqns if id(equation) not in taken])
    made = dict.fromkeys(variable for equation in when_due for variable in equation.outvars)
    if trees.size_in_bytes([each.aval for each in made]) < hardware.limits().branch_bytes:
        return lambda argument, due: step(argument)
    read = _variables([*reports, *(atom for equation in when_due for atom in equation.invars)])
    shared = [variable for variable in read if variable not in made]

    def evaluate(inputs: list[Any], equations: list[Any], outputs: list[Any], values: list[Any]) -> list[Any]:
        effects = {effect for equation in equations for effect in equation.effects}
        part = core.Jaxpr([], inputs, outputs, equations, effects, jaxpr.debug_info.with_unknown_names())
        return jax.core.eval_jaxpr(part, [], *values)

    def call(argument: Tree, due: jax.Array) -> Tree:
        given = [*step.constants, *jax.tree.leaves(argument)]
        results = evaluate([*jaxpr.constvars, *jaxpr.invars], always, [*others, *shared], given)
        reported = jax.lax.cond(
            due,
            lambda: evaluate(shared, when_due, reports, results[len(others) :]),
            lambda: trees.zeros([atom.aval for atom in reports]),
        )
        sources = {False: iter(results), True: iter(reported)}
        return jax.tree.unflatten(jax.tree.structure(step.shapes), [next(sources[marked]) for marked in is_report])

    return call


def _equations_behind(outputs: list[Any], equations: list[Any]) -> list[Any]:
    """Those that the outputs need, and those with effects, in order."""
    needed, kept = _variables(outputs), []
    for equation in reversed(equations):
        if equation.effects or any(variable in needed for variable in equation.outvars):
            kept.append(equation)
            needed |= _variables(equation.invars)
    return kept[::-1]


def _variables(atoms: Iterable[Any]) -> dict[Any, None]:
    """An ordered set, so that every process and every run builds the same program."""
    return dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal))
