"""Converts Python's and SymPy's notation, such as "sqrt(2)/2" or "x**2 + 1", to LaTeX. Nothing is evaluated."""

import ast
import re
import warnings

_CONSTANTS = {"I": "i", "E": "e", "oo": r"\infty ", "inf": r"\infty ", "infinity": r"\infty "}
_GREEK_LETTERS = "pi|theta|alpha|beta|phi|omega|sigma|mu|rho|tau"
_TRIGONOMETRIC = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?"
_OPERATOR_TEMPLATES = {
    ast.Add: "{0} + ({1})",
    ast.Sub: "{0} - ({1})",
    ast.Mult: r"({0}) \cdot ({1})",
    ast.Div: r"\frac{{{0}}}{{{1}}}",
    ast.Pow: "({0})^{{{1}}}",
}
_FUNCTION_TEMPLATES = {
    ("sqrt", 1): r"\sqrt{{{0}}}",
    ("cbrt", 1): r"\sqrt[3]{{{0}}}",
    ("exp", 1): "e^{{{0}}}",
    ("ln", 1): r"\ln({0})",
    ("log", 2): r"\log_{{{1}}}({0})",
    ("log2", 1): r"\log_{{2}}({0})",
    ("log10", 1): r"\log_{{10}}({0})",
    ("abs", 1): "|{0}|",
    ("factorial", 1): "({0})!",
    ("floor", 1): r"\lfloor {0} \rfloor",
    ("binomial", 2): r"\binom{{{0}}}{{{1}}}",
    ("comb", 2): r"\binom{{{0}}}{{{1}}}",
    ("fraction", 2): r"\frac{{{0}}}{{{1}}}",
    ("rational", 2): r"\frac{{{0}}}{{{1}}}",
    ("eq", 2): "{0} = {1}",
}
_INTERVAL_BRACKETS = {"Interval": "[]", "Interval.open": "()", "Interval.Lopen": "(]", "Interval.Ropen": "[)"}
_BARE_COMMAND = re.compile(rf"(?<![a-zA-Z\\])({_GREEK_LETTERS}|{_TRIGONOMETRIC}|ln|log|sqrt)(?![a-zA-Z])")
_PYTHON_ONLY = re.compile(r"\*|\^[-(]|\d[eE][-+]?\d|\dj\b|_\d{3}|\b(?:[a-zA-Z]{2,}\d*|[IE])\b")


def rewrite_container(text: str) -> str:
    """Rewrite SymPy's "Interval.open(1, 2)", "Union(a, b)" and "Matrix([[1], [2]])" with brackets."""
    if not (call := re.fullmatch(r"([A-Z][\w.]+)\((.*)\)", text)):
        return text
    if brackets := _INTERVAL_BRACKETS.get(call[1]):
        opening = "(" if call[2].startswith("-oo") else brackets[0]
        return opening + call[2] + (")" if call[2].endswith("oo") else brackets[1])
    if call[1] == "Matrix" and (rows := re.findall(r"\[([^\[\]]*)\]", call[2])):
        return r"\begin{pmatrix}" + r" \\ ".join(row.replace(",", " &") for row in rows) + r"\end{pmatrix}"
    return call[2] if call[1] == "Union" else text


def convert_to_latex(text: str, log_command: str = r"\ln") -> str:
    """Return `text` as LaTeX. `log_command` is what a call of `log` with one argument becomes."""
    if "\\" not in text and _PYTHON_ONLY.search(text):
        try:
            with warnings.catch_warnings(action="ignore"):
                return _convert_node(ast.parse(text.replace("^", "**"), mode="eval").body, log_command)
        except SyntaxError, ValueError, RecursionError, MemoryError:
            pass  # The text may mix the two notations, as "2sqrt(3)" does.
    text = _BARE_COMMAND.sub(r"\\\1 ", text.replace("**", "^"))
    return re.sub(r"(\\sqrt|\^) ?(\((?:[^()]|\([^()]*\))*\)|(?<= )\d+|-\d+)", r"\1{\2}", text)


def _convert_node(node: ast.expr, log_command: str) -> str:
    match node:
        case ast.Constant(bool()):
            pass
        case ast.Constant(int(value) | float(value)):
            return re.sub(r"(.+)e\+?(-?)0*(\d+)", r"(\1 \\cdot 10^{\2\3})", repr(value))
        case ast.Constant(complex() as value):
            coefficient = int(value.imag) if value.imag.is_integer() else value.imag
            return rf"({_convert_node(ast.Constant(coefficient), log_command)} \cdot i)"
        case ast.Name(name) | ast.Attribute(ast.Name("math" | "np" | "numpy" | "sympy" | "sp"), name):
            return rf"\{name} " if re.fullmatch(_GREEK_LETTERS, name) else _CONSTANTS.get(name, name)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as operator, operand):
            return f"{'-' if isinstance(operator, ast.USub) else ''}({_convert_node(operand, log_command)})"
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATOR_TEMPLATES:
            operands = _convert_node(left, log_command), _convert_node(right, log_command)
            return _OPERATOR_TEMPLATES[type(operator)].format(*operands)
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name(), name), arguments, []):
            converted = [_convert_node(argument, log_command) for argument in arguments]
            if template := _FUNCTION_TEMPLATES.get((name.lower(), len(converted))):
                return template.format(*converted)
            name = re.sub("^a(?!rc)", "arc", name)
            if len(converted) == 1 and (name == "log" or re.fullmatch(_TRIGONOMETRIC, name)):
                command = log_command if name == "log" else f"\\{name}"
                return f"{command}({converted[0]})"
    raise ValueError(f"{type(node).__name__} is not a mathematical expression")
