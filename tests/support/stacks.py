"""Seeded networks of repeated layers, with all that can make one layer unlike the rest."""

NAMINGS = {
    "list": "layers.{}.{}",
    "stems": "encoder/block_{}/{}",
    "gaps": "net.{}0.{}",
    "flat": "{1}_{0}",
    "none": None,
}


class Stack:
    """`quirks` are what is irregular. Without them, the layers must come out as one fold."""

    def __init__(self, g, depth, naming="list", quirks=()):
        self.g, self.naming, self.quirks = g, NAMINGS[naming], set(quirks)
        self.kinds = [
            g.pick("mlp", "gated", "masked", "plain", "norm") for _ in range(g.pick(2, 3))
        ]
        self.kinds.append("mlp")
        self.odd, self.outputs, self._tied = g.random.randrange(depth), {}, {}
        start = x = g.input("x", "b", "t", 4)
        self.mask = g.Sigmoid(g.Unsqueeze(g.input("mask", "b", "t"), [2]))
        states = []
        for index in range(depth):
            states.append(x := self.layer(x, index))
            if "states" in quirks or ("one state" in quirks and index == self.odd):
                self.outputs[f"hidden.{index}"] = x
        if "stacked" in quirks:
            x = g.Concat(*(g.Unsqueeze(each, [0]) for each in states), axis=0)
        self.outputs["y"] = g.Tanh(x) + start if "skip" in quirks else g.Tanh(x)

    def weight(self, index, part, *shape):
        is_tied = "tied" in self.quirks or ("one tied" in self.quirks and part.startswith("up"))
        if not is_tied or part not in self._tied:
            part_name = part.replace(".", "_") if self.naming == NAMINGS["flat"] else part
            name = self.naming and self.naming.format(index, part_name)
            self._tied[part] = self.g.weight(*shape, name=name)
        return self._tied[part]

    def layer(self, x, index):
        g, is_odd = self.g, index == self.odd
        for position, kind in enumerate(self.kinds):

            def linear(y, role, *shape, letter="abcd"[position]):
                name = f"{role}_{letter}"
                y = y @ self.weight(index, f"{name}.weight", *shape)
                return y + self.weight(index, f"{name}.bias", shape[1])

            if kind == "mlp":
                activate = g.Sigmoid if is_odd and "activation" in self.quirks else g.Tanh
                hidden = activate(linear(x, "up", 4, 6))
                if "inner" in self.quirks or (is_odd and "one inner" in self.quirks):
                    self.outputs[f"inner.{index}.{'abcd'[position]}"] = g.Neg(hidden)
                x = x + linear(hidden, "down", 6, 4) * (
                    0.25 if is_odd and "scale" in self.quirks else 0.5
                )
            elif kind == "gated":
                gate = g.Sigmoid(linear(x, "gate", 4, 4))
                x = gate * g.Tanh(linear(x, "up", 4, 4)) + (1.0 - gate) * x
            elif kind == "masked":
                mask = g.Neg(self.mask) if index % 2 and "masks" in self.quirks else self.mask
                x = linear(x, "mix", 4, 4) * mask
            elif kind == "plain":
                x = g.LeakyRelu(
                    linear(x, "fc", 4, 4), alpha=0.1 + index / 9 * ("slopes" in self.quirks)
                )
            else:
                eps = 0.1 if is_odd and "epsilon" in self.quirks else 1e-5
                scale = self.weight(index, f"norm_{'abcd'[position]}.weight", 4)
                x = g.LayerNormalization(x, scale, epsilon=eps)
        if "cache" in self.quirks:
            joined = g.Concat(g.input(f"past.{index}.key", "b", "p", 4), x, axis=1)
            self.outputs[f"present.{index}.key"] = joined
            x = x + g.ReduceMean(joined, axes=[1])
        return g.Reshape(x, g.Shape(x)) * g.Cast(g.size(self.mask, 1), to=1) / 4.0


REGULAR = ["cache", "states", "inner", "tied", "one tied", "skip", "scale", "epsilon", "slopes"]
IRREGULAR = ["activation", "one state", "one inner", "masks", "stacked"]
