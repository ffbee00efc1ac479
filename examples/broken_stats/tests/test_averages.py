from stats import mean, median


def test_mean():
    assert mean([1, 2]) == 1.5


def test_median():
    assert median([1, 5, 9]) == 5


def test_median_of_unsorted_values():
    assert median([9, 1, 5]) == 5


def test_median_of_an_even_number():
    assert median([1, 2, 3, 4]) == 2.5
