"""PyTorch modules and programs, judged by themselves and by ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import eshkol_port
from eshkol_port import EshkolError, import_model, verify
from support.ports import assert_faithful

full, exhaustive = pytest.mark.full, pytest.mark.exhaustive


@pytest.fixture
def torch(quickly_compiled):
    return pytest.importorskip("torch")


@pytest.fixture
def zoo(torch):
    from support import torch_models

    return torch_models


def module_of(torch, forward, **buffers):
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.parametrize(
    ("name", "words"),
    [
        pytest.param(
            "Cnn", ["(batch-norm (conv pooled p.conv2) p.norm2)", "statistic"], marks=full
        ),
        pytest.param(
            "Transformer", [":causal #t", "(fold", "(transpose p.embed.weight)"], marks=exhaustive
        ),
        pytest.param("Mlp", ["(weight shift :role constant)", "p.temperature"], marks=exhaustive),
        pytest.param("Encoder", ["(attention", "(fold"], marks=exhaustive),
        pytest.param("Lstm", ["(lstm", "sequence_length"], marks=exhaustive),
        pytest.param("Gru", ["(gru", "sequence_length"], marks=exhaustive),
    ],
)
def test_a_module_ports_verifies_and_exports(name, words, torch, zoo, tmp_path):
    module, draw = zoo.build(getattr(zoo, name)), zoo.INPUTS[getattr(zoo, name)]
    before = {key: x.clone() for key, x in module.state_dict().items()}
    model = import_model(module, inputs=draw(1, 5))
    assert all(part.training for part in module.modules())
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    assert [word for word in words if word not in model.source] == []
    assert not model._notes
    outside = model._provenance.weights
    trained = {outside[path].name if path in outside else path for path in model._trained()}
    assert trained == dict(module.named_parameters()).keys()
    result = module.eval()(**(others := draw(3, 9)))
    first = torch.utils._pytree.tree_leaves(result)[0].detach()
    assert_faithful(model, module, others, first, tmp_path)


@full
def test_a_pt2_file_ports_and_is_opened_again_only_when_the_user_says_so(
    torch, zoo, cli, monkeypatch
):
    free = ({0: torch.export.Dim("batch", max=64)},)
    program = torch.export.export(
        zoo.build(zoo.Mlp).eval(), (torch.randn(2, 6),), dynamic_shapes=free
    )
    torch.export.save(program, "net.pt2")
    assert "batch_size ≤ 64" in cli("import net.pt2 -o port").err
    assert cli("verify port --against net.pt2").status == 0
    assert cli("verify port --allow python").status == 0
    opened = []
    monkeypatch.setattr(torch.export, "load", opened.append)
    for options in ("", "--gradients", "--reference pytorch"):
        assert "can run Python code" in cli(f"verify port {options}").err
    assert not opened


@full
def test_a_branch_on_a_size_fixes_it_and_an_assertion_does_not(torch):
    def forward(self, x):
        assert x.shape[1] <= 20
        return x * 2 if x.shape[0] < 10 else x

    model = import_model(module_of(torch, forward), inputs=torch.randn(2, 5))
    assert "[2 sequence_length]" in model.source
    assert "axis 0 of x is fixed at 2: line" in model._notes[0]


@full
def test_what_a_port_cannot_do_is_refused(torch):
    def counting(self, x):
        self.calls += 1
        return x * self.calls

    for module, message in [
        (module_of(torch, counting, calls=torch.zeros(())), "changes calls when it runs"),
        (module_of(torch, lambda self, x: x if x.sum() > 0 else -x), "cannot trace Net"),
        (module_of(torch, lambda self, x: torch.special.zeta(x, x)), "zeta.* is not supported"),
        (torch.ones(2), "Tensor cannot be ported"),
    ]:
        with pytest.raises(EshkolError, match=message):
            import_model(module, inputs=torch.ones(()))


@exhaustive
def test_samples_may_be_float64_and_an_output_may_be_named_as_an_input(torch):
    module = module_of(torch, lambda self, x: {"x": self.layer(x), "same": x})
    module.layer = torch.nn.Linear(3, 2)
    model = import_model(module, inputs=np.ones((2, 3)))
    assert list(model({"x": torch.ones(4, 3)})) == ["x", "same"]
    assert verify(model, module).verdict == "pass"


@exhaustive
def test_weights_that_are_each_others_transpose_stay_apart(torch):
    module = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.Linear(4, 6))
    module[1].weight.data = module[0].weight.data.T.clone()
    assert (
        import_model(module, inputs=torch.randn(2, 6))._weights.keys() == module.state_dict().keys()
    )


@full
def test_tensors_are_taken_wherever_arrays_are(torch, tiny):
    model, data = eshkol_port.load(tiny), dict(np.load(tiny.parent / "data.npz"))
    tensors = {name: torch.tensor(np.stack([x, x], -1))[..., 0] for name, x in data.items()}
    arrays, inputs = ({n: each[n] for n in model.input_names} for each in (data, tensors))
    assert_array_equal(model(inputs)["logits"], model(arrays)["logits"])
    assert verify(model, inputs=inputs).passed
    losses = (
        eshkol_port.train(model, x, loss="cross-entropy", steps=2).losses for x in (data, tensors)
    )
    assert_array_equal(*losses)
    params = {
        path: torch.tensor(np.asarray(x)).bfloat16().requires_grad_()
        for path, x in model._trained().items()
    }
    rounded = model.with_params({path: x.detach().float().numpy() for path, x in params.items()})
    assert_array_equal(model.with_params(params)(inputs)["logits"], rounded(arrays)["logits"])
    applied = model.apply({path: x.float() for path, x in params.items()}, inputs)
    assert_allclose(applied["logits"], rounded(arrays)["logits"], atol=1e-5)
    with pytest.raises(EshkolError, match="cannot be read"):
        model({**inputs, "input_ids": inputs["input_ids"].to("meta")})


@exhaustive
def test_a_backward_of_its_own_is_said_to_be_lost(torch):
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, slope: -slope)

    module = module_of(torch, lambda self, x: Reversal.apply(x).sin())
    model = import_model(module, inputs=(np.ones(3, "float32"),))
    assert any("differentiates Reversal as it computes" in note for note in model._notes)
    assert not verify(model, module, gradients=True).passed


@exhaustive
def test_a_count_of_chunks_fixes_the_length(torch):
    module = module_of(torch, lambda self, x: sum(part.mean(1) for part in x.split(4, 1)))
    with pytest.warns(UserWarning, match="axis 1 of x is fixed at 7"):
        import_model(module, inputs=(torch.randn(2, 7, 4),))


@exhaustive
def test_a_stopped_gradient_is_said_to_pass(torch):
    module = module_of(torch, lambda self, x: x + (x.round() - x).detach())
    with pytest.warns(UserWarning, match="where detach or no_grad stopped them"):
        import_model(module, inputs=(torch.randn(2, 3),))


@exhaustive
def test_a_permutation_comes_from_the_checkpoint(torch, tmp_path):
    from safetensors.torch import save_file

    x, order = torch.randn(2, 4), torch.tensor([3, 0, 2, 1])
    module = module_of(torch, lambda self, x: x[:, self.order], order=order.flip(0))
    save_file({"module.order": order}, tmp_path / "other.safetensors")
    model = import_model(module, inputs=(x,)).with_weights(tmp_path / "other.safetensors")
    assert_array_equal(*model({"x": x}).values(), x[:, order])
