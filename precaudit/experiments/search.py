"""Finding a small sufficient subset with few tests."""

from collections.abc import Callable, Sequence

Test = Callable[[Sequence[str]], bool]


def minimal_subset(candidates: Sequence[str], passes: Test) -> list[str]:
    """A subset that passes and from which no member can be dropped. All candidates together must pass.

    The shortest prefix that passes ends in a member, which bisection finds in about `log2(n)` tests; the
    search then goes on before it. So earlier candidates are preferred. Adding a candidate need not help,
    since the set that is returned has itself been tested, with and without each member.
    """
    members: list[str] = []
    end, stride = len(candidates), len(candidates)
    while end and not passes(members):
        # `members` pass with the first `high` candidates, and fail with the first `low`.
        low, high = 0, end
        while high - low > 1:
            # Where members lie close together, the next one is looked for nearby first.
            middle = max((low + high) // 2, high - stride)
            if passes([*candidates[:middle], *members]):
                high, stride = middle, 2 * stride
            else:
                low = middle
        members.insert(0, candidates[high - 1])
        end, stride = high - 1, end - high + 1
    return without_spares(members, passes)


def without_spares(members: list[str], passes: Test) -> list[str]:
    while True:
        others = ([name for name in members if name != spare] for spare in reversed(members))
        if (smaller := next(filter(passes, others), None)) is None:
            return members
        members = smaller
