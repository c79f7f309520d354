"""Seeded random models, written out as source, and random ways of using them."""

import contextlib
import importlib.util
import random
import sys
from dataclasses import dataclass

import torch

CHANNELS = 8

_HEAD = """\
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class ChannelNorm(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.scale, self.gamma = shape[0] ** 0.5, nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return F.normalize(x, dim=1) * self.scale * self.gamma


class ChannelLayerNorm(ChannelNorm):
    def forward(self, x):
        u = x.mean(1, keepdim=True)
        return self.gamma * ((x - u) / torch.sqrt((x - u).pow(2).mean(1, keepdim=True) + 1e-3))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1))
        self.register_buffer("total", torch.zeros(8))
"""


class Writer:
    """Draws the statements of a model. Each takes `h` to another `h` of the same shape."""

    def __init__(self, draw):
        self.draw, self.rank = draw, draw.choice([1, 2, 2, 3])
        self.members, self.methods, self.by_kind = [], [], {}

    def member(self, kind, text):
        """A new attribute, or now and then one of the same kind that is in use already."""
        earlier = self.by_kind.setdefault(kind, [])
        if earlier and self.draw.random() < 0.25:
            text = self.draw.choice(earlier)
            if self.draw.random() < 0.5:
                return text
        earlier.append(name := f"self.m{len(self.members)}")
        self.members.append(f"{name} = {text}")
        return name

    def conv(self, inputs=CHANNELS):
        draw = self.draw
        if draw.random() < 0.1:
            return self.member(inputs, f"nn.ConvTranspose{self.rank}d({inputs}, 8, 3, padding=1)")
        mode = draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
        size, groups, bias = draw.choice([1, 3, 3]), draw.choice([1, 1, 8]), draw.random() < 0.7
        options = f"padding={size // 2}, groups={groups}, bias={bias}, padding_mode={mode!r}"
        return self.member(inputs, f"nn.Conv{self.rank}d({inputs}, 8, {size}, {options})")

    def norm(self, channels=CHANNELS):
        draw, rank = self.draw, self.rank
        affine, tracks = draw.random() < 0.8, draw.random() < 0.5
        kinds = [
            f"nn.GroupNorm(2, {channels}, affine={affine})",
            f"nn.BatchNorm{rank}d({channels}, momentum={draw.choice([0.1, 0.5, None])})",
            f"nn.InstanceNorm{rank}d({channels}, 1e-3, 0.2, {affine}, {tracks})",
            f"ChannelNorm({channels}{', 1' * rank})",
            f"ChannelLayerNorm({channels}{', 1' * rank})",
            f"nn.LayerNorm(6, 1e-3, {affine})",
            f"nn.RMSNorm(6, 1e-3, {affine})",
        ]
        return self.member(f"norm {channels}", draw.choice(kinds))

    def activation_module(self):
        inplace = self.draw.random() < 0.4
        kinds = "GELU()", "PReLU()", "Tanh()", f"LeakyReLU(0.2, {inplace})"
        kinds += f"ReLU({inplace})", f"SiLU({inplace})", f"SiLU({inplace})"
        kinds += f"ReLU6({inplace})", f"Hardswish({inplace})", "Sigmoid()", "GELU('tanh')"
        return self.member("activation", f"nn.{self.draw.choice(kinds)}")

    def activated(self, z):
        spellings = "F.silu({})", "F.relu({}, True)", "{}.relu_()", "F.leaky_relu({}, 0.1)"
        if self.draw.random() < 0.4:
            return self.draw.choice(spellings).format(z)
        return f"{self.activation_module()}({z})"

    def column(self):
        return self.member("column", f"nn.Parameter(torch.ones(8{', 1' * self.rank}))")

    def sequence(self):
        between = self.draw.choice(["nn.Identity()", "nn.Dropout(0.3)", "nn.Dropout(0.0)"])
        layers = [self.norm(), *[between] * (self.draw.random() < 0.3), self.activation_module()]
        return self.member("sequence", f"nn.Sequential({', '.join([*layers, self.conv()])})")

    def checkpointed(self):
        body, name = self.statements(2, is_pure=True), f"part{len(self.methods)}"
        self.methods.append(_method(f"{name}(self, h)", ["h = h * 1", *body, "return h"]))
        return f"h = checkpoint(self.{name}, h, use_reentrant={self.draw.random() < 0.2})"

    def statements(self, count, is_pure=False):
        draw, rank, conv, norm, activated = (
            self.draw,
            self.rank,
            self.conv,
            self.norm,
            self.activated,
        )
        pads = [draw.randint(0, 1) for _ in range(2 * rank)]
        crop = ", ".join(f": h.shape[{2 + axis}]" for axis in range(rank))
        mode = draw.choice(["constant", "replicate"])
        pool = f"F.{draw.choice(['avg', 'max'])}_pool{rank}d(h, 2)"
        pure = [
            lambda: f"h = {conv()}(h)",
            lambda: f"h = {activated(f'{norm()}(h)')}",
            lambda: f"h = {activated(f'{norm()}({conv()}(h))')}",
            lambda: f"h = {norm()}(h); h = {activated('h')}",
            lambda: f"h = {activated(f'({norm()}(h) * {self.column()} + {self.column()})')}",
            lambda: f"h = torch.add({norm()}(h), {self.column()}, alpha=2)",
            lambda: f"h = {self.sequence()}(h)",
            lambda: f"s = {self.sequence()}; h = s[1:](s[0](h) + {self.column()})",
            lambda: f"h = {activated(f'(h + {conv()}(h))')}",
            lambda: f"h = h * 2; h += {conv()}(h)",
            lambda: f"h = h * 2; h[:, 4:] += {activated(f'{norm(4)}(h[:, :4])')}",
            lambda: f"h = {conv()}(F.pad(h, {pads}, {mode!r}))[:, :, {crop}]",
            lambda: f"h = F.interpolate({pool}, h.shape[2:])",
            lambda: f"h = {draw.choice(['h.clone()', 'h * 1', 'h / 1.0', 'F.pad(h, (0, 0))'])}",
        ]
        effects = [
            lambda: "skip = h",
            lambda: f"h = {conv(16)}(torch.cat([h, skip], 1))",
            lambda: f"z = {norm()}(h); h = {activated('z')}; results.append(z)",
            lambda: f"results.append({draw.choice(['h', 'h.clone()', 'h[:, 1:]', 'x * 1'])})",
            lambda: (
                f"h = h + self.cache.mean(); self.cache.data = {draw.choice('xh')}.detach().clone()"
            ),
            lambda: (
                "h = h * self.total[1].cos(); "
                f"torch.mul({self.column()}.detach().flatten(), 1, out=self.total)"
            ),
            lambda: "results.append(self.total.clone()); self.total.add_(1)",
            lambda: "results.append(x.clone()); x.detach().mul_(0.5)",
            self.checkpointed,
            self.checkpointed,
        ]
        return [draw.choice(pure if is_pure else pure + effects)() for _ in range(count)]

    def source(self):
        body = self.statements(self.draw.randint(2, 5))
        start = f"results, h = [], {self.draw.choice(['x.sin()', f'{self.conv()}(x.sin())', 'x'])}"
        forward = _method("forward(self, x)", [start, "skip = h", *body, "return h, *results"])
        members = "".join(f"        {line}\n" for line in self.members)
        return _HEAD + members + "".join(self.methods) + forward


def _method(head, lines):
    return f"\n    def {head}:\n" + "".join(f"        {line}\n" for line in lines)


@dataclass
class Call:
    """One step of a program: how it calls the model, and what it does around that."""

    shape: tuple
    job: str
    is_training: bool
    watches: bool
    meanwhile: str
    loss: str


class Program:
    """A model and the calls that a program makes of it."""

    def __init__(self, seed, folder):
        draw = random.Random(seed)
        writer = Writer(draw)
        self.seed, self.source = seed, writer.source()
        path = folder / f"program_{seed}.py"
        path.write_text(self.source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        self.module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        self.is_last, self.autocasts = writer.rank > 1 and draw.random() < 0.4, draw.random() < 0.1
        # With frozen layers or one sample, PyTorch's channels-last norms crash or go wrong.
        self.freezes = not self.is_last and draw.random() < 0.25
        batches = [2, 3] if self.is_last and "Norm" in "".join(writer.members) else [1, 2, 3]
        shapes = [
            (
                draw.choice(batches),
                CHANNELS,
                *[draw.randint(4, 7) for _ in range(writer.rank - 1)],
                6,
            )
            for _ in range(2)
        ]
        job, is_training = (
            draw.choice(["learn", "learn", "no_grad", "inference"]),
            draw.random() < 0.6,
        )
        self.calls = [
            Call(
                shapes[index == 2],
                job,
                is_training ^ (draw.random() < 0.1),
                draw.random() < 0.15,
                draw.choice(["nothing", "nothing", "input", "results", "biases"]),
                draw.choice(["random", "random", "sum", "sign"]),
            )
            for index in range(3)
        ]

    def __str__(self):
        settings = {key: vars(self)[key] for key in ("seed", "is_last", "autocasts", "freezes")}
        return "\n".join(map(str, [self.source[len(_HEAD) :], settings, *self.calls]))

    def _stored(self, tensor):
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        is_last = self.is_last and tensor.ndim in formats
        return tensor.contiguous(memory_format=formats[tensor.ndim]) if is_last else tensor

    def run(self, prepare, data):
        """Yield all that each call lets the program see. `prepare` gets the model ready."""
        torch.manual_seed(data)
        model, frames = self.module.Model(), {}
        for index, parameter in enumerate(model.parameters()):
            parameter.data = self._stored(parameter.data + 0.2 * torch.randn(parameter.shape))
            parameter.requires_grad_(not self.freezes or index % 3 == 1)
        function = prepare(model)
        for call in self.calls:
            # A stream reuses its frame's memory.
            frame = frames.setdefault(call.shape, self._stored(torch.empty(call.shape)))
            leaf = frame.copy_(torch.randn(call.shape)).detach().requires_grad_(not self.freezes)
            yield self._call(call, model.train(call.is_training), function, leaf)
            for parameter in model.parameters():
                parameter.data *= 1.05

    def _call(self, call, model, function, leaf):
        jobs = {
            "learn": torch.enable_grad,
            "no_grad": torch.no_grad,
            "inference": torch.inference_mode,
        }
        seen, norms = {}, [it for it in model.modules() if "Norm" in type(it).__name__]
        with contextlib.ExitStack() as stack:
            stack.enter_context(jobs[call.job]())
            stack.enter_context(torch.autocast("cpu", enabled=self.autocasts))
            if call.watches and norms:
                watch = lambda _, inputs, z: seen.__setitem__("hooked", z.detach().clone())  # noqa: E731
                stack.enter_context(norms[-1].register_forward_hook(watch))
            x = leaf.clone() if call.job == "learn" else leaf.detach()
            results = function(x)
            seen |= {f"result {i}": it.detach().clone() for i, it in enumerate(results)}
            seen["strides"] = [
                [s for n, s in zip(it.shape, it.stride(), strict=True) if n > 1] for it in results
            ]
            seen["views"] = [it._is_view() for it in results]
            seen["sharing"] = _sharing([x, *results, *model.buffers()])
            seen["input"] = x.detach().clone()
        if roots := [it for it in results if it.requires_grad]:
            seen |= _learn(call, model, leaf, x, roots)
        return seen | {name: it.clone() for name, it in model.named_buffers()}


def _sharing(tensors):
    addresses = [it.untyped_storage().data_ptr() for it in tensors]
    return list(map(addresses.index, addresses))


def _learn(call, model, leaf, x, roots):
    losses = {"random": lambda y: y * torch.randn(y.shape), "sum": lambda y: y, "sign": torch.sgn}
    loss = sum(losses[call.loss](it).sum() for it in roots)
    changed = {
        "nothing": [],
        "input": [x],
        "results": roots,
        "biases": [it for name, it in model.named_parameters() if name.endswith("bias")],
    }
    for tensor in changed[call.meanwhile]:
        tensor.detach().add_(1)
    model.zero_grad()
    loss.backward()
    gradients = {name: it.grad for name, it in [("x", leaf), *model.named_parameters()]}
    return {f"gradient of {name}": it for name, it in gradients.items() if it is not None}
