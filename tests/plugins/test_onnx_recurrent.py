"""RNN, GRU, LSTM and ReverseSequence."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.errors import EshkolError
from eshkol_lang.ops.recurrent import lstm
from support.layers import assert_agrees, feed_of, maybe, node_model, pick, seeds
from support.models import normal, port

pytestmark = pytest.mark.usefixtures("quickly_compiled")

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
NUMBERS = {
    **dict.fromkeys(["Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], 1),
    **dict.fromkeys(["Affine", "HardSigmoid", "ScaledTanh"], 2),
}


def layer_inputs(op_type, time=5, batch=7, ways=1):
    rows, state = 2 * GATES[op_type], normal(ways, batch, 2)
    lengths = np.resize(np.int32([time, 1, 0, time - 1]), batch)
    weights = [normal(ways, *shape) / 2 for shape in ((rows, 3), (rows, 2), (2 * rows,))]
    more = [-state, normal(ways, 6).tolist()] if op_type == "LSTM" else []
    return [normal(time, batch, 3), *(each.tolist() for each in weights), lengths, state, *more]


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("seed", seeds(40))
def test_random_attributes_agree_with_onnxruntime_at_two_sizes(op_type, seed, tmp_path):
    random = np.random.default_rng([seed, GATES[op_type]])
    direction = pick(random, "forward", "reverse", "bidirectional", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    attributes = {"direction": direction, "hidden_size": 2, "clip": maybe(random, 0.75)}
    if seed % 2:
        names = [pick(random, *NUMBERS) for _ in range(ways * FUNCTIONS[op_type])]
        if op_type == "RNN":  # Here ONNX Runtime wants an alpha and a beta for each direction.
            names = [pick(random, "Affine", "HardSigmoid", "ScaledTanh") for _ in names]
        alphas, betas = (
            [random.uniform(0.2, 0.8) for n in names if NUMBERS[n] > i] for i in (0, 1)
        )
        attributes |= {"activations": names, "activation_alpha": alphas or None}
        attributes |= {"activation_beta": betas or None}
        if {"Softplus", "Relu"} & set(names):  # Unclipped, these can make the states explode.
            attributes["clip"] = 1.5
    switch = {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(op_type)
    attributes |= {switch: maybe(random, 1)} if switch else {}
    kept = [True] * 3 + list(random.random(5) < 0.6)
    first, second = (
        [
            x if keep else None
            for x, keep in zip(layer_inputs(op_type, *sizes, ways), kept, strict=False)
        ]
        for sizes in ((5, 7), (2, 1))
    )
    free, opset = {5: "time", 7: "batch"}, pick(random, 7, 14, 22)
    model, feed = node_model(op_type, first, opset, 2 + (op_type == "LSTM"), free, **attributes)
    assert_agrees(model, [feed, feed_of(second)], tmp_path, tolerance=2e-5)


def test_the_source_names_only_what_is_unusual(tmp_path):
    model, _ = node_model("LSTM", layer_inputs("LSTM")[:5], hidden_size=2)
    assert "(lstm in0 p.in1 p.in2 p.in3 :lengths in4)" in port(model, tmp_path).source


@pytest.mark.full
def test_padding_reaches_neither_the_outputs_nor_the_gradients():
    x, *weights, lengths = map(np.float32, layer_inputs("LSTM", ways=2)[:5])
    padded = np.where((np.arange(5)[:, None] < lengths)[..., None], x, np.nan)

    def total(weights, x):
        return sum(y.sum() for y in lstm(x, *weights, direction="both", lengths=np.int32(lengths)))

    slopes = jax.jit(jax.grad(total))
    for clean, spoiled in zip(slopes(weights, x), slopes(weights, padded), strict=True):
        assert_allclose(spoiled, clean, equal_nan=False)


@pytest.mark.parametrize("op_type", ["GRU", "ReverseSequence"])
def test_a_length_beyond_the_sequence_is_an_error(op_type, tmp_path):
    inputs = layer_inputs("GRU")[:5]
    inputs = inputs if op_type == "GRU" else [inputs[0], np.int64(inputs[4])]
    model, feed = node_model(op_type, inputs)
    name = list(feed)[-1]
    with pytest.raises(EshkolError, match="a length of 6 is out of range for a sequence of 5"):
        port(model, tmp_path)(feed | {name: feed[name] + 1})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"activations": ["Swish"]}, "the activation Swish"),
        ({"activations": ["Affine"]}, "needs an alpha and a beta for Affine"),
        ({"direction": "sideways"}, "direction = sideways"),
        ({"direction": "bidirectional"}, "axis 0 of its recurrence"),
        ({"hidden_size": 4}, "needs equal hidden sizes"),
    ],
)
def test_a_layer_that_makes_no_sense_is_refused(attributes, message, tmp_path):
    with pytest.raises(EshkolError, match=message):
        port(node_model("RNN", layer_inputs("RNN"), **attributes)[0], tmp_path)
