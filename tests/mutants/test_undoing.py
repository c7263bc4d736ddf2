from fsdp_conformance.mutants.undoing import undone_in

OLDER = """
class Unit:
    def reduce(self, grads, size):
        "An old docstring."
        assert grads
        total = sum(grads)
        if size > 1:
            log(total)
            total = total / 2
        elif size:
            total = 0
        grads.clear()
        return total
"""
NEWER = """
class Unit:
    def reduce(self, grads, size):
        "A new docstring."
        if not grads:
            raise ValueError
        total: float = sum(grads)
        grads.append("seen")
        if size > 1:
            print(end="")
            total += 0
            total = total / size
        elif size == 1:
            total = -total
        return total

    def new_method(self):
        return 1
"""


def results(source):
    exec(source, scope := {})
    grads = [3, 9]
    return scope["Unit"]().reduce(grads, 3), scope["Unit"]().reduce([5], 1), grads


def test_each_change_is_undone_alone_and_rewording_is_no_change():
    older = OLDER.replace("log(total)", "total += 0")
    undone = [results(change.apply(NEWER)) for change in undone_in("unit.py", NEWER, older)]
    assert results(NEWER) == (4, -5, [3, 9, "seen"])
    assert undone == [
        (4, -5, [3, 9]),
        (4, -5, [3, 9, "seen"]),
        (6, -5, [3, 9, "seen"]),
        (4, 0, [3, 9, "seen"]),
        (4, -5, []),
    ]


def test_a_version_that_needs_a_deleted_name_is_left_out():
    assert not any("log" in change.new for change in undone_in("unit.py", NEWER, OLDER))


def test_logs_and_warnings_are_no_changes():
    newer = "def step(x):\n    warnings.warn('old', stacklevel=2)\n    logger.info('%s', x)\n    return x\n"
    assert not list(undone_in("unit.py", newer, "def step(x):\n    warnings.warn('old')\n    return x\n"))
