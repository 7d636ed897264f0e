from jaxagents.credit.table import Target
from jaxagents.learning.packing import build_tries, to_pack
from tests.scripted import call


def target(prompt, ids, advantage=1.0, **fields):
    return Target(call(prompt=prompt, ids=ids, **fields), advantage, 1.0)


def test_each_call_trains_in_its_own_context():
    (trie,) = build_tries([target([5, 6], [7, 8, 9]), target([5, 6, 9, 10], [11])], [16])
    assert trie.tokens == [5, 6, 7, 8, 9, 10]
    assert trie.positions == [0, 1, 2, 3, 2, 3]
    assert trie.ends == [6, 6, 4, 4, 6, 6]
    rows = to_pack([trie], 1, [8]).rows
    assert rows.token[0, :4].tolist() == [7, 8, 9, 11]
    assert rows.source[0, :4].tolist() == [1, 2, 3, 5]
    assert rows.policy_weight[0].tolist() == [1, 1, 1, 1, 0, 0, 0, 0]


def test_equal_replies_share_tokens_and_keep_their_own_advantages():
    (trie,) = build_tries([target([5], [7, 8], 1.0), target([5], [7, 8], -2.0)], [16])
    assert trie.tokens == [5, 7]
    assert to_pack([trie], 1, [4]).rows.advantage.tolist() == [[1, 1, -2, -2]]


def test_a_trie_over_the_budget_repeats_its_ancestors():
    tries = build_tries([target([1, 2, 3], [n, n, n]) for n in (4, 5, 6)], [7])
    assert [trie.tokens for trie in tries] == [[1, 2, 3, 4, 4, 5, 5], [1, 2, 3, 6, 6]]


def test_many_equal_replies_do_not_overflow_the_rows():
    tries = build_tries([target([1], [2, 3, 4]) for _ in range(5)], [8])
    assert [len(trie.rows) for trie in tries] == [6, 6, 3]


def test_forced_tokens_have_no_row():
    (trie,) = build_tries([target([1], [2, 3, 4, 5], allowed=((2,), (3, 9), (4,), (5,)))], [8])
    assert (trie.tokens, [index for _, index, _ in trie.rows]) == ([1, 2], [1])


def test_work_is_spread_over_the_devices():
    tries = build_tries([target([n] * 10, [1]) for n in range(40)], [1000], devices=4)
    assert len(tries) == 4
    assert max(len(trie.tokens) for trie in tries) <= 110


def test_only_the_last_dispatch_is_evened_out():
    tries = build_tries([target([n] * 10, [1]) for n in range(48)], [50, 100], devices=4)
    assert [len(trie.tokens) for trie in tries] == [100] * 4 + [30, 30, 20]


def test_a_small_remainder_takes_small_packs_and_a_large_one_a_large_pack():
    def sizes(count):
        tries = build_tries([target([n] * 10, [1]) for n in range(count)], [100, 400])
        return [len(trie.tokens) for trie in tries]

    assert sizes(52) == [400, 100, 20]
    assert sizes(75) == [400, 350]
