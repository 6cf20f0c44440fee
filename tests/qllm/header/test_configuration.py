"""The header writes a model's configuration as JSON."""

import locale
import shutil
import subprocess

import numpy as np
import pytest

from support.header import ODD_NAMES, Block, Config, any_bits

BLOCK = Block(1, 2, 3, 1, 24, 2, 0.1, -0.7, True, False, True, False, True, 3, 5)
BLOCK_JSON = {
    "type": "geometric",
    "scoring": "geodesic",
    "activation": "gelu_tanh",
    "ff_type": "gated",
    "hidden_dim": 24,
    "num_heads": 2,
    "dropout_rate": 0.1,
    "curvature": -0.7,
    "causal": True,
    "pre_norm": False,
    "unprojected": True,
    "additive_weights": False,
    "ff_bias": True,
    "window": 3,
    "kan_grid": 5,
}
MODEL = (16, 2, 11, 32, 2, True, False)
MODEL_JSON = {
    "dim": 16,
    "num_layers": 2,
    "vocab_size": 11,
    "max_seq_len": 32,
    "positional_encoding": "learned",
    "final_norm": True,
    "tied_output": False,
}


def test_the_configuration_leads_the_header(file):
    alphabet = "".join(ODD_NAMES)
    assert file.write(w=np.ones(2), config=Config(*MODEL, alphabet.encode(), BLOCK)) is None
    assert file.header().startswith(b'{"__metadata__":{"qllm":"')
    assert file.config() == MODEL_JSON | BLOCK_JSON | {"alphabet": alphabet}
    assert file.read(w=np.ones(2)) is None


def test_blocks_are_listed_whole(file):
    assert file.write(config=Config(*MODEL, blocks=(Block * 2)(BLOCK, BLOCK))) is None
    assert file.config() == MODEL_JSON | {"blocks": [BLOCK_JSON] * 2}


@pytest.mark.parametrize(
    ("option", "spellings"),
    [
        ("type", "standard geometric sparse"),
        ("scoring", "dot_product additive geodesic"),
        ("activation", "gelu relu swish gelu_tanh"),
        ("ff_type", "standard gated kan"),
        ("positional_encoding", "none sinusoidal learned"),
    ],
)
def test_an_enum_is_spelled_out_or_refused(file, option, spellings):
    def write(value):
        config = Config()
        setattr(config if hasattr(config, option) else config.block, option, value)
        return file.write(config=config)

    for value, spelling in enumerate(spellings.split()):
        assert write(value) is None
        assert file.config()[option] == spelling
    for value in (-1, len(spellings.split())):
        assert f"unknown {option} {value}" in write(value)


def test_floats_get_the_shortest_digits_that_read_back(file, rng):
    values = any_bits(rng, "float32", (2000,))
    values = np.append(values[np.isfinite(values)], np.float32([0, 100, 1e-45, 3.4028235e38]))
    blocks = (Block * len(values))(*(Block(curvature=value) for value in values))
    assert file.write(config=Config(num_layers=len(values), blocks=blocks)) is None
    written = [block["curvature"] for block in file.config(parse_int=float)["blocks"]]
    assert written == [float(str(value)) for value in values]


def test_floats_ignore_a_locale_with_a_decimal_comma(file, tmp_path, monkeypatch):
    if shutil.which("localedef"):
        characters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
        (tmp_path / "map").write_text(f"<code_set_name> ASCII\nCHARMAP\n{characters}END CHARMAP\n")
        numbers = 'decimal_point ","\nthousands_sep ""\ngrouping -1'
        source = f"LC_NUMERIC\n{numbers}\nEND LC_NUMERIC\n".encode()
        command = ["localedef", "-c", "-f", tmp_path / "map", tmp_path / "de_DE"]
        subprocess.run(command, input=source, capture_output=True)
        monkeypatch.setenv("LOCPATH", str(tmp_path))
    before = locale.setlocale(locale.LC_NUMERIC)
    try:
        locale.setlocale(locale.LC_NUMERIC, "de_DE")
    except locale.Error:
        pytest.skip("needs a locale with a decimal comma")
    try:
        assert locale.localeconv()["decimal_point"] == ","
        assert file.write(config=Config(block=BLOCK)) is None
    finally:
        locale.setlocale(locale.LC_NUMERIC, before)
    assert file.config()["curvature"] == -0.7


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config(block=Block(curvature=np.nan)), "curvature that is not finite"),
        (Config(block=Block(dropout_rate=np.inf)), "dropout_rate that is not finite"),
        (Config(alphabet=b"caf\xe9"), "alphabet that is not UTF-8"),
        (Config(*MODEL, blocks=(Block * 2)(BLOCK, Block(9))), "block 1 has the unknown type 9"),
    ],
)
def test_a_bad_configuration_is_refused_before_writing(file, config, message):
    assert message in file.write(config=config)
    assert not any(file.path.parent.iterdir())
