from itertools import count, islice

import pytest

from edge_runtime.common.thread_map import THREAD_COUNT, map_in_threads


def test_results_and_errors_keep_their_order():
    results = map_in_threads(lambda number: 100 // (50 - number), range(100))
    assert list(islice(results, 50)) == [100 // (50 - number) for number in range(50)]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_work_runs_only_a_few_items_ahead():
    numbers = count()
    assert next(map_in_threads(str, numbers)) == "0"
    assert next(numbers) == 2 * THREAD_COUNT + 1
