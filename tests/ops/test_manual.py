import doctest
from pathlib import Path


def test_the_examples_in_the_manual_give_what_it_shows():
    outcome = doctest.testfile(
        str(Path(__file__).parents[2] / "docs" / "operations.md"), module_relative=False
    )
    assert outcome.attempted
    assert not outcome.failed
