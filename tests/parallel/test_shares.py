from collections import deque

import pytest

from voxtool.parallel.executor import take


@pytest.mark.parametrize(("fewest", "expected"), [(0, [8, 8, 7, 4, 2, 1]), (3, [8, 8, 7, 4, 3])])
def test_shares_shrink_towards_the_end_but_not_below_the_fewest(fewest, expected):
    left = deque(range(30))
    assert [len(take(left, 8, 2, fewest)) for _ in iter(left.__len__, 0)] == expected
