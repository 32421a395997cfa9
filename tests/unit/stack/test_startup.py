"""The state machine of a stack's start, driven by services that behave in any way."""

from hypothesis import given, strategies as st

from vclust.model.stack.project import Dependency, Project, StackService
from vclust.model.stack.startup import Phase, Startup

CONDITIONS = ["service_started", "service_healthy", "service_completed_successfully"]
CRASH = [Phase.STARTING, Phase.RESTARTING]
LIVES = {
    "serves": [Phase.STARTING, Phase.CHECKING, Phase.UP],
    "completes": [Phase.STARTING, Phase.UP, Phase.COMPLETED],
    "fails": [Phase.STARTING, Phase.FAILED],
    "is sick": [Phase.STARTING, Phase.CHECKING, Phase.UNHEALTHY],
    "recovers": [*CRASH, Phase.STARTING, Phase.UP],
    "loops": CRASH * 200,
}


@st.composite
def projects(draw):
    services = []
    for number in range(draw(st.integers(1, 5))):
        earlier = draw(st.sets(st.sampled_from(range(number)))) if number else ()
        needs = (
            Dependency(f"s{it}", draw(st.sampled_from(CONDITIONS)), draw(st.booleans()))
            for it in earlier
        )
        replicas = draw(st.integers(1, 2))
        services.append(StackService(f"s{number}", replicas=replicas, depends_on=(*needs,)))
    return Project("p", tuple(draw(st.permutations(services))), ())


def ranks(startup, name):
    return [rank for rank, it in startup.services.items() if it.name == name]


@given(projects(), st.data(), st.randoms())
def test_nothing_starts_early_and_the_start_ends_unless_it_awaits_a_server(project, data, random):
    startup = Startup(project)
    lives = {rank: data.draw(st.sampled_from(sorted(LIVES))) for rank in startup.services}
    left = {
        rank: [*LIVES[lives[rank]]] for rank, it in startup.services.items() if not it.depends_on
    }
    seen = {rank: set() for rank in lives}
    while not (startup.is_ready or startup.failure) and any(left.values()):
        rank = random.choice([rank for rank in left if left[rank]])
        seen[rank].add(phase := left[rank].pop(0))
        for released in startup.change(rank, phase, int(phase in (Phase.FAILED, Phase.RESTARTING))):
            assert released not in left
            left[released] = [*LIVES[lives[released]]]
            for need in startup.services[released].depends_on:
                wanted = dict(
                    zip(CONDITIONS, (Phase.STARTING, Phase.UP, Phase.COMPLETED), strict=True)
                )
                phase = wanted[need.condition] if need.is_required else Phase.STARTING
                assert all(phase in seen[it] for it in ranks(startup, need.service))
    needs = [need for service in project.services for need in service.depends_on]
    if startup.is_ready:
        assert left.keys() == lives.keys()
        for rank in (it for it in lives if lives[it] in ("fails", "is sick", "loops")):
            on_it = [it for it in needs if it.service == startup.services[rank].name]
            assert on_it
            assert not any(it.is_required for it in on_it)
    elif startup.failure:
        assert lives[startup.failure.rank] != "serves"
    else:
        awaited = (it.service for it in needs if it.condition == CONDITIONS[2])
        assert any(lives[r] in ("serves", "recovers") for it in awaited for r in ranks(startup, it))


@given(projects())
def test_each_stops_once_and_before_what_it_depends_on(project):
    startup = Startup(project)
    order = startup.stop_order()
    assert sorted(rank for group in order for rank in group) == sorted(startup.services)
    turn = {startup.services[rank].name: n for n, group in enumerate(order) for rank in group}
    assert all(turn[it.name] < turn[n.service] for it in project.services for n in it.depends_on)


@given(projects(), st.data())
def test_a_restored_stack_is_ready_whatever_had_become_of_its_services(project, data):
    startup = Startup(project)
    for rank in startup.services:
        phase = data.draw(st.sampled_from([it for it in Phase if it is not Phase.WAITING]))
        startup.change(rank, phase, 1, is_earlier=True)
    assert startup.is_ready


def test_a_service_may_crash_for_as_long_as_another_is_still_coming():
    startup = Startup(Project("p", (StackService("db"), StackService("app")), ()))
    startup.change(0, Phase.CHECKING)
    for phase in [*CRASH * 20, Phase.STARTING]:
        startup.change(1, phase, 1)
    startup.change(0, Phase.UP)
    startup.change(1, Phase.UP)
    assert startup.is_ready


def test_only_lasting_failures_end_the_start():
    startup = Startup(Project("p", (StackService("app"),), ()))
    for is_lasting in (False, True):
        assert not startup.failure
        for phase in CRASH * 9:
            startup.change(0, phase, 1, is_lasting=is_lasting)
    assert startup.failure
