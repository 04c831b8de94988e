"""Every name, argument, default and flag of each release is still there."""

import pytest

from tests.release.record import RELEASES, read
from tests.release.surface import describe, losses


@pytest.fixture(scope="module")
def present(tmp_path_factory):
    return describe(tmp_path_factory.mktemp("datasets"))


def test_the_first_release_has_its_record():
    assert "0.1.0" in RELEASES


@pytest.mark.parametrize("release", RELEASES)
def test_nothing_public_is_lost(release, present):
    assert losses(read(release, "surface"), present) == []


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        ("a b=1 * c=2", None),
        ("a b=1 d=3 * e=4 c=2", None),
        ("a=0 b=1 c=2", None),
        ("a d=3 b=1 * c=2", "the order"),
        ("a * b=1 c=2", "the order"),
        ("a b=1", "c is gone"),
        ("a b=2 * c=2", "the default of b"),
        ("a b=1 * c", "the default of c"),
        ("a b=1 * c=2 d", "d is new"),
    ],
)
def test_only_additions_are_allowed(now, problem):
    found = losses({"f": ["a", "b=1", "*", "c=2"]}, {"f": now.split(), "g": None})
    assert [problem in line for line in found] == ([True] if problem else [])
