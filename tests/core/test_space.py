from fusetune_core.space import Space


def test_a_config_from_before_a_parameter_was_added_is_judged_by_the_value_that_it_implies():
    space = Space({"tile": (16, 32), "stages": (1, 2)}, lambda p: p["tile"] * p["stages"] != 32, added={"stages": 1})
    assert {"tile": 16} in space
    assert {"tile": 32} not in space
    assert {"tile": 32, "stages": 2} in space
    assert {"stages": 1} not in space
    assert list(space) == [{"tile": 16, "stages": 1}, {"tile": 32, "stages": 2}]


def test_an_added_parameter_that_this_problem_lacks_is_not_implied():
    space = Space({"tile": (16,)}, added={"stages": 1})
    assert {"tile": 16} in space
    assert {"tile": 16, "stages": 1} not in space
