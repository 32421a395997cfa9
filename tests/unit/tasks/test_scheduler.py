from hypothesis import given, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.work import lines_run
from vclust.tasks.scheduler import Scheduler, Shape

RANKS = 3
shapes = st.builds(
    Shape,
    st.integers(1, 5),
    st.sets(st.integers(0, RANKS - 1)).map(lambda ranks: tuple(sorted(ranks))),
    st.booleans(),
    at_once=st.none(),
    array=st.just(""),
)


def present(*slots):
    scheduler = Scheduler(slots)
    for rank in range(len(slots)):
        scheduler.set_present(rank, True)
    return scheduler


def start_all(scheduler):
    return dict(iter(scheduler.start_next, None))


class Campaign(RuleBasedStateMachine):
    @initialize(slots=st.lists(st.integers(1, 4), min_size=RANKS, max_size=RANKS))
    def begin(self, slots):
        self.slots, self.scheduler, self.away = slots, present(*slots), set()
        self.waiting, self.running, self.ended, self.count = {}, {}, {}, 0

    def free(self, rank):
        used = sum(n for shares in self.running.values() for r, n in shares if r == rank)
        return 0 if rank in self.away else self.slots[rank] - used

    def fits(self, shape, room):
        sizes = [max(0, room(rank)) for rank in shape.ranks or range(RANKS)]
        return (sum if shape.is_spread else max)(sizes) >= shape.cores

    def queue(self):
        return sorted(self.waiting, key=lambda task: (-self.waiting[task][0], task))

    @rule(priority=st.integers(-1, 1), shape=shapes)
    def submit(self, priority, shape):
        can_fit = self.scheduler.most(shape) >= shape.cores
        assert can_fit == self.fits(shape, self.slots.__getitem__)
        if can_fit:
            self.count += 1
            self.waiting[self.count] = priority, shape
            self.scheduler.add(self.count, priority, shape)

    @precondition(lambda self: self.waiting)
    @rule(data=st.data(), again=st.none() | shapes)
    def cancel_and_perhaps_resubmit(self, data, again):
        task = data.draw(st.sampled_from(sorted(self.waiting)))
        priority, shape = self.waiting.pop(task)
        self.scheduler.remove(task, priority, shape)
        if again and self.scheduler.most(again) >= again.cores:
            self.waiting[task] = priority, again
            self.scheduler.add(task, priority, again)

    @precondition(lambda self: self.running)
    @rule(data=st.data())
    def finish(self, data):
        task = data.draw(st.sampled_from(sorted(self.running)))
        del self.running[task]
        self.scheduler.finish(task)

    @rule(rank=st.integers(0, RANKS - 1), is_present=st.booleans())
    def come_or_go(self, rank, is_present):
        (self.away.discard if is_present else self.away.add)(rank)
        self.scheduler.set_present(rank, is_present)

    @rule(rank=st.integers(0, RANKS - 1))
    def lose(self, rank):
        self.slots[rank] = 0
        room = self.slots.__getitem__
        misfits = [task for task, (_, it) in self.waiting.items() if not self.fits(it, room)]
        assert self.scheduler.resize(rank, 0) == sorted(misfits)
        self.waiting = {task: it for task, it in self.waiting.items() if task not in misfits}

    @rule(limit=st.none() | st.integers(0, 4))
    def set_limit(self, limit):
        self.scheduler.limit = limit

    @invariant()
    def the_first_starts_if_it_fits_and_none_is_overbooked(self):
        while self.waiting:
            first, limit = self.queue()[0], self.scheduler.limit
            has_room = limit is None or len(self.running) < limit
            started = self.scheduler.start_next()
            if has_room and self.fits(self.waiting[first][1], self.free):
                assert started[0] == first
            if not started:
                return
            task, shares = started
            _, shape = self.waiting.pop(task)
            assert has_room
            assert sum(cores for _, cores in shares) == shape.cores
            assert shape.is_spread or len(shares) == 1
            for rank, cores in shares:
                assert 0 < cores <= self.free(rank)
                assert rank in (shape.ranks or range(RANKS))
            self.running[task] = shares
        assert self.scheduler.start_next() is None


TestCampaign = Campaign.TestCase
TestCampaign.settings = settings(max_examples=60, stateful_step_count=40)


@given(st.lists(st.integers(2, 4), min_size=1, max_size=3), st.booleans(), st.randoms())
def test_an_endless_supply_of_small_tasks_does_not_starve_a_wide_one(slots, is_spread, random):
    scheduler, total, wide, longest = present(*slots), sum(slots), sum(slots) + 1, 9
    for task in range(1, 400):
        is_wide = task == wide
        cores = (sum if is_spread else max)(slots) if is_wide else 1
        scheduler.add(task, 0, Shape(cores, (), is_spread and is_wide))
    ends, now = {}, 0
    while wide not in (started := start_all(scheduler)):
        ends |= {task: now + random.randint(1, longest) for task in started}
        assert len(ends) <= total
        task = min(ends, key=ends.get)
        now = ends.pop(task)
        scheduler.finish(task)
        assert now <= 2 * longest


def test_a_small_task_fills_a_gap_only_while_older_ones_block_the_wide_one():
    scheduler = present(2)
    for task, cores in enumerate([1, 2, 1, 1, 1], 1):
        scheduler.add(task, 0, Shape(cores))
    assert list(start_all(scheduler)) == [1, 3]
    for ends, starts in ((3, [4]), (1, []), (4, [2]), (2, [5])):
        scheduler.finish(ends)
        assert list(start_all(scheduler)) == starts


@given(shapes, st.integers(1, 3), st.randoms())
def test_an_array_runs_as_many_at_once_as_it_may_and_holds_nobody_up(shape, at_once, random):
    scheduler, array = present(20, 20, 20), shape._replace(at_once=at_once, array="a")
    scheduler.occupy(99, array, (((shape.ranks or [0])[0], shape.cores),))  # from a checkpoint
    for task in range(1, 10):
        scheduler.add(task, 0, array)
    scheduler.add(10, 0, array._replace(array="another"))
    running = {99, *start_all(scheduler)}
    assert running == {99, *range(1, at_once), 10}
    for task in range(at_once, 10):
        scheduler.finish(ended := random.choice(sorted(running - {10})))
        assert [*start_all(scheduler)] == [task]
        running ^= {ended, task}


def test_tasks_are_spread_over_the_ranks():
    scheduler = present(2, 2, 2)
    for task in range(1, 4):
        scheduler.add(task, 0, Shape(1))
    assert sorted(start_all(scheduler).values()) == [((0, 1),), ((1, 1),), ((2, 1),)]


def test_a_task_for_one_rank_costs_the_same_however_many_ranks_have_tasks():
    def cost(count):
        scheduler = present(*[3] * count)
        for task in range(4 * count):
            scheduler.add(task, 0, Shape(2, (task % count,)))
        running = list(start_all(scheduler))

        def drain():
            for task in running:
                scheduler.finish(task)
                running.extend(start_all(scheduler))

        lines = lines_run(drain)
        assert len(running) == 4 * count
        return lines / count

    assert cost(64) < 1.2 * cost(8)
