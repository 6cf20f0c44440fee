"""The tree example reaches the precision that it prints, and draws its picture."""

import re
import struct
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "embed_tree.esk"


def read_matrix(path):
    """Read an ESKT file without our decoder: a mark, a version, the rank, the sizes, the data."""
    data, header = Path(path).read_bytes(), struct.Struct("<4sII2Q")
    return np.frombuffer(data, "<f8", offset=header.size).reshape(header.unpack_from(data)[3:])


def mean_average_precision(points):
    """Rank by the textbook's distance in the ball, with ties counted against the embedding."""
    room = 1 - np.sum(points**2, -1)
    gaps = np.sum((points[:, None] - points) ** 2, -1)
    distances = np.arccosh(1 + 2 * gaps / np.outer(room, room))
    np.fill_diagonal(distances, np.inf)
    averages = []
    for node, row in enumerate(distances):
        family = (node - 1) // 3, 3 * node + 1, 3 * node + 2, 3 * node + 3
        relevant = row[[other for other in family if 0 <= other < len(points)]]
        averages.append(np.mean([np.sum(relevant <= d) / np.sum(row <= d) for d in relevant]))
    return np.mean(averages)


@pytest.mark.full
def test_the_tree_example_reaches_the_precision_that_it_prints(cli):
    outcome = cli("run", EXAMPLE)
    assert outcome.status == 0, outcome.err

    points = read_matrix("tree.eskt")
    assert points.shape == (1093, 5)
    assert np.array_equal(points, points.astype("float32"))
    assert np.linalg.norm(points, axis=-1).max() < 1
    precision = mean_average_precision(points)
    assert precision >= 0.9
    printed = re.search(r"1093 nodes in 5 dimensions: mean average precision (\S+)", outcome.out)
    # A near tie that float32 decides the other way moves the mean by 0.5 / 1093 at most.
    assert float(printed[1]) == pytest.approx(precision, abs=1e-3)

    picture = ElementTree.parse("tree.svg")
    _disc, *nodes = picture.findall("{*}circle")
    assert (len(nodes), len(picture.findall("{*}polyline"))) == (121, 120)
    assert len({node.get("fill") for node in nodes}) == 5
