"""The expressions in constraints and placeholders: a small part of Python, interpreted and never executed."""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raytuner.core.axis import Axis
from raytuner.core.axis_table import AXES
from raytuner.core.errors import InputError, did_you_mean

MAX_EXPRESSION_CHARS = 2000
_MAX_MAGNITUDE = 1e30

Evaluator = Callable[[Any], Any]

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: float(base) ** power,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs}
_DERIVED = ("gradient_accumulation_steps", "global_batch_size", "num_gpus", "nodes")
_CONSTANTS = {"true": True, "false": False, "null": None}


def compile_expression(text: str, variables: Mapping[str, Evaluator], kind: str) -> Evaluator:
    """`variables` maps each allowed name to a function of the subject that the result is called with.

    `kind` says in messages what the expression is, such as `constraint`.
    """
    if len(text) > MAX_EXPRESSION_CHARS:
        raise InputError(f"{kind}s: an expression is longer than {MAX_EXPRESSION_CHARS} characters")
    try:
        evaluate = _compile(ast.parse(text.strip(), mode="eval").body, variables)
    except SyntaxError as error:
        raise InputError(f"{kind} {text!r}: {error.msg}; use ==, <=, and, or, not, in") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{kind} {text!r}: {error or 'nested too deeply'}") from None

    def value(subject: Any) -> Any:
        try:
            return evaluate(subject)
        except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{kind} {text!r} cannot be evaluated: {error}") from None

    return value


def layout_variables(constants: Mapping[str, Any], own_axes: Iterable[str]) -> dict[str, Evaluator]:
    """The names that an expression over a Candidate may use."""

    def constant(value: Any) -> Evaluator:
        return lambda _: value

    def own_axis(name: str) -> Evaluator:
        return lambda c: dict(c.custom + c.refined + c.reference_settings + c.changed_settings)[name]

    def table_axis(axis: Axis) -> Evaluator:
        get = operator.attrgetter(axis.name)
        return (lambda c: axis.neutral if get(c) is None else get(c)) if axis.is_off_when_blank else get

    return {
        **{key: constant(value) for key, value in constants.items()},
        **{name: operator.attrgetter(name) for name in _DERIVED},
        "acc_steps": operator.attrgetter("gradient_accumulation_steps"),
        **{name: table_axis(axis) for axis in AXES for name in (axis.name, *axis.short_names)},
        **{name: own_axis(name) for name in own_axes},
    }


def _arithmetic(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    # Text or a list times a number could fill the memory.
    if not isinstance(left, int | float) or not isinstance(right, int | float):
        raise TypeError("arithmetic needs numbers")
    if abs(result := operation(left, right)) > _MAX_MAGNITUDE:
        raise OverflowError("a number is too large")
    return result


def _deciding_operand(operands: list[Evaluator], subject: Any, stops_at: bool) -> Any:
    """As in Python, `and` and `or` give one of their operands and not a truth value, so `2 or 1` is 2."""
    for operand in operands[:-1]:
        if bool(value := operand(subject)) == stops_at:
            return value
    return operands[-1](subject)


def _compile(node: ast.expr, variables: Mapping[str, Evaluator]) -> Evaluator:
    def each(*nodes: ast.expr) -> list[Evaluator]:
        return [_compile(child, variables) for child in nodes]

    match node:
        case ast.Constant(value=value):
            return lambda _: value
        case ast.Name(id=name) if name in variables:
            return variables[name]
        case ast.Name(id=name) if name in _CONSTANTS:
            return lambda _: _CONSTANTS[name]
        case ast.Name(id=name):
            raise ValueError(f"unknown name {name!r}{did_you_mean(name, variables)}; text needs quotes")
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            parts = each(*items)
            return lambda s: [part(s) for part in parts]
        case ast.BoolOp(op=connective, values=items):
            parts, stops_at = each(*items), isinstance(connective, ast.Or)
            return lambda s: _deciding_operand(parts, s, stops_at)
        case ast.UnaryOp(op=ast.Not() | ast.USub() as sign, operand=operand):
            (inner,) = each(operand)
            return (lambda s: not inner(s)) if isinstance(sign, ast.Not) else (lambda s: -inner(s))
        case ast.BinOp(left=left, op=symbol, right=right) if type(symbol) in _ARITHMETIC:
            first, second = each(left, right)
            operation = _ARITHMETIC[type(symbol)]
            return lambda s: _arithmetic(operation, first(s), second(s))
        case ast.Compare(left=left, ops=symbols, comparators=items):
            parts = each(left, *items)
            tests = [(_COMPARISONS[type(symbol)], a, b) for symbol, a, b in zip(symbols, parts, parts[1:])]
            return lambda s: all(test(a(s), b(s)) for test, a, b in tests)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            condition, then, otherwise = each(test, body, orelse)
            return lambda s: then(s) if condition(s) else otherwise(s)
        case ast.Call(func=ast.Name(id=name), args=items, keywords=[]) if name in _FUNCTIONS:
            parts = each(*items)
            return lambda s: _FUNCTIONS[name](*(part(s) for part in parts))
    raise ValueError(
        f"{ast.unparse(node)[:60]!r} is not allowed; use axes, numbers, text, arithmetic, comparisons, "
        "and, or, not, min, max and abs"
    )
