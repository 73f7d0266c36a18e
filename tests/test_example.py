from moe_ft.example import places_by_turns


def test_groups_take_turns_and_keep_their_own_order():
    assert places_by_turns("aaabcb") == [0, 3, 4, 1, 5, 2]
    assert places_by_turns([]) == []
