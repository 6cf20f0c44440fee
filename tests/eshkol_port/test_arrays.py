"""What safetensors cannot hold."""

import numpy as np
import pytest
import safetensors

from eshkol_port import EshkolError
from eshkol_port.files.arrays import write_safetensors


@pytest.mark.parametrize("array", [np.ones(2, np.complex128), np.array(["a"], "T")])
def test_a_dtype_that_the_format_lacks_is_refused_with_its_tensor(array, tmp_path):
    with pytest.raises(EshkolError, match=r"odd is (c128|str), which safetensors cannot hold"):
        write_safetensors(tmp_path / "a.safetensors", {"odd": array})


def test_metadata_may_name_a_file_whose_name_is_not_utf8(tmp_path):
    write_safetensors(path := tmp_path / "a.safetensors", {"a": np.ones(2)}, {"from": "caf\udce9"})
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"from": "caf?"}
