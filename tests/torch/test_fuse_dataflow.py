"""A rewritten method does what its source says, on layers that only write down their calls."""

import itertools
import random
import runpy
import textwrap
from types import FunctionType, SimpleNamespace

import pytest

from gradkernels.torch._fuse import dataflow, marks, source, waits
from gradkernels.torch._fuse.layers import Bound

ROLES = frozenset(
    {
        ("self.norm", dataflow.NORM),
        ("self.other_norm", dataflow.NORM),
        ("self.drop", dataflow.BETWEEN),
        ("self.act", dataflow.ACTIVATION),
        ("self.layers", dataflow.SEQUENCE),
    }
)


class Recorder:
    """Each layer's result is the number of its call, so the log holds the whole flow of data."""

    def __init__(self, flag):
        self.flag, self.log = flag, []
        self.layers = [self.norm, self.act]

    def __getattr__(self, name):
        def layer(*arguments, **options):
            self.log.append((name, arguments, options))
            self.flag ^= name == "flip"
            return 2 ** len(self.log)

        return layer


def defined(bodies, folder):
    path = folder / "methods.py"
    texts = [textwrap.indent(textwrap.dedent(body).strip(), "    ") for body in bodies]
    head = "(self, c, x=-1, y=-3, h=-7):\n"
    path.write_text("".join(f"def f{i}{head}{text}\n" for i, text in enumerate(texts)))
    names = runpy.run_path(str(path))
    return [names[f"f{i}"] for i in range(len(texts))]


def chains_run(method, context=""):
    """How often the rewritten method calls `in_turn`, on the path where it does so most.

    A sum counts 100, and so does its activation.
    """
    calls = []

    def in_turn(first, input, *further):
        calls[-1] += 1
        for layer in [*first, *further]:
            input = layer(input)
        return input

    def waiting(first, input, *further):
        return waits.Waiting([*first, *further], input)

    def past(value, function):
        waits.settled(value)
        return function

    def ended(first, value, *further):
        calls[-1] += 100 * len([*first, *further, "sum"])
        return waits.ended(first, value, *further)

    helpers = {it.__name__: it for it in (in_turn, waiting, past, ended, waits.plus, waits.settled)}
    rewritten = FunctionType(method.__code__, method.__globals__, None, method.__defaults__)
    marks._add_chains(rewritten, ROLES)
    for flag, c in itertools.product([False, True], repeat=2):
        calls.append(0)
        stock, ours, unmarked = Recorder(flag), Recorder(flag), Recorder(flag)
        vars(ours)[dataflow.MARK] = SimpleNamespace(**helpers, bound=Bound)
        expected = method(stock, c), stock.log
        assert (rewritten(ours, c), ours.log) == expected, context
        assert (rewritten(unmarked, c), unmarked.log) == expected, context
    return max(calls)


FUSED = [
    "return self.act(self.norm(x))",
    "return self.act(self.norm(x, y))",
    "return self.conv(self.act(self.drop(self.norm(self.conv(x))), 0.2, inplace=True))",
    "h = self.norm(x); h = self.drop(h); h = self.act(h); return h",
    "h = self.norm(x); y = self.conv(self.act(h)); return x + y",
    "h = self.norm(x); x += self.act(h); return x",
    "h = self.norm(x); y = self.act(h); h = self.conv(y); return h",
    "return [self.act(self.norm(it)) for it in [x]]",
    "for layer in self.layers: x = layer(x)\nreturn x",
    "if c: h = self.norm(x)\nelse: h = self.norm(x, y)\nreturn self.act(h)",
    "h = self.norm(self.flip(x))\nif self.flag: h = self.act(h)\nreturn h",
    "for i in [0]: h = self.norm(x); x = self.act(h)\nreturn x",
]
NOT_FUSED = [
    "h = self.norm(x); return self.act(h) + h",
    "h = self.norm(x); y = self.act(h); return y + h",
    "h = self.norm(x); y = self.act(h); h += y; return y",
    "h = self.norm(x); h = h * y; return self.act(h)",
    "h = self.norm(x); return self.conv(x) + self.act(h)",
    "h = self.norm(x); return c and self.act(h)",
    "y = h = self.norm(x); h = self.act(h); return y + h",
    "return self.act(h := self.norm(x)) + h",
    "return self.act(self.norm(x), self.conv(y))",
    "return self.act(self.conv(self.norm(x)))",
    "later = lambda: h; h = self.norm(x); y = self.act(h); return later()",
    "h = self.norm(x); y = self.act(h); return locals()['h']",
    "for i in [0, 1]: x = self.conv(h); h = self.norm(x); y = self.act(h)\nreturn y",
    "for layer in self.layers: x = layer(x)\nreturn layer(x)",
    "try: h = self.norm(x); return self.act(h)\nfinally: self.conv(h)",
    "h = self.norm(x)\nif self.norm.__name__: h = self.act(h)\nreturn h",
    "if c: h = self.norm(x)\nif self.flag: h = self.act(h); global g; g = h\nreturn h",
    "return (lambda self: self.act(self.norm(x)))(self)",
]


@pytest.mark.parametrize("body", FUSED + NOT_FUSED)
def test_only_a_result_that_nothing_else_reads_is_fused(body, tmp_path):
    assert chains_run(*defined([body], tmp_path)) % 100 == (body in FUSED)


SUMS = {
    "h = self.norm(x); h += y; h = self.act(h); return h": 2,
    "h = self.norm(x)\nif c: y = self.conv(y)\nh += y; return self.conv(self.act(h))": 2,
    "h = self.norm(x)\nif c: h = self.conv(h)\nif self.flag: h = 5\nreturn self.act(y + h)": 2,
    "h = self.norm(x); h = self.conv(h); h = self.norm(h); h += self.conv(x); return h": 1,
    "h = self.norm(x)\nif c: h = self.drop(h)\ny = h + x; return self.act(y, 0.1)": 2,
    "return self.act(self.norm(self.conv(x)) + self.conv(self.conv(x)))": 2,
    "return self.conv(x) + self.drop(self.norm(y))": 1,
    "h = self.norm(x); h += h; y = self.act(h); return y, h": 1,
    "h = self.norm(x); y = h + x; return y, h": 0,
    "h = self.norm(x); return self.act(h + x, h)": 0,
    "h = self.norm(x); x += 1; h += x; return h": 0,
    "h = self.norm(x)\nif c: return h\nreturn h + x": 0,
    "if c: h = self.norm(x)\nreturn h + x": 0,
    "h = self.norm(x); y = locals()['h']; return h + y": 0,
}


@pytest.mark.parametrize("body", SUMS)
def test_a_norm_waits_for_a_sum_that_alone_reads_it(body, tmp_path):
    assert chains_run(*defined([body], tmp_path)) == 100 * SUMS[body]


def test_a_value_that_outlives_its_iteration_is_not_activated_twice(tmp_path):
    body = """
    for i in 0, 1:
        if i == 0:
            h = self.norm(x)
        y = self.act(h)
    return y
    """
    assert chains_run(*defined([body], tmp_path)) == 0


def random_expression(draw, name, depth=2):
    if depth == 0 or draw.random() < 0.15:
        return name if draw.random() < 0.8 else draw.choice("xyh")
    inner = random_expression(draw, name, depth - draw.choice([1, depth, depth]))
    if draw.random() < 0.15:
        return " + ".join(draw.sample([inner, random_expression(draw, name, depth - 1)], 2))
    if draw.random() < 0.1:
        return f"self.act(self.norm({inner}))"
    layer = draw.choices(["norm", "act", "drop", "other_norm", "conv", "flip"], [5, 5, 1, 1, 1, 1])[
        0
    ]
    return f"self.{layer}({inner})"


def random_block(draw, depth, jumps=("return x, h",)):
    name, lines = draw.choice("yhh"), []
    for _ in range(draw.randint(1, 4)):
        kind = draw.random() if depth else draw.uniform(0.35, 1)
        if kind < 0.35:
            test = draw.choice(["c", "self.flag", "len(self.log) % 3"])
            is_loop = kind < 0.1
            heads = ["for _ in 0, 1, 2:" if is_loop else f"if {test}:", "else:"]
            inner = (*jumps, "break", "continue") if is_loop else jumps
            for head, allowed in zip(heads[: draw.randint(1, 2)], (inner, jumps), strict=False):
                lines += [head, textwrap.indent(random_block(draw, depth - 1, allowed), "    ")]
        elif kind < 0.38:
            lines.append(draw.choice(jumps))
        else:
            target, sign = draw.choice([name, name, "x", "y"]), "+=" if kind > 0.93 else "="
            lines.append(f"{target} {sign} {random_expression(draw, name)}")
    return "\n".join(lines)


def test_random_methods(tmp_path):
    draw = random.Random(0)
    bodies = [f"{random_block(draw, 2)}\nreturn {draw.choice('xyh')}" for _ in range(200)]
    counts = list(map(chains_run, defined(bodies, tmp_path), bodies))
    assert sum(map(bool, counts)) > len(counts) / 3
    assert sum(it >= 100 for it in counts) > 5


def test_a_source_that_has_changed_since_the_import_is_not_read(tmp_path):
    (method,) = defined(["return self.act(self.norm(x))"], tmp_path)
    defined(["return self.act(self.norm(y))"], tmp_path)
    assert source.tree_of(method) is None
