"""Properties of the one function that decides a job's state."""

from hypothesis import given, settings, strategies as st
from msgspec.structs import replace

from vclust.jobs.reconcile import ExitReport, Liveness, Observation, SchedulerView, reconcile
from vclust.jobs.record import Job
from vclust.model.states import State

seeded = settings(derandomize=True, max_examples=300)
MOMENTS = st.none() | st.sampled_from([1.0, 2.0])
REASONS = st.sampled_from(["", "one", "another"])
VIEWS = st.builds(SchedulerView, st.sampled_from(State), REASONS, MOMENTS, st.booleans())
EXITS = st.builds(
    ExitReport,
    st.sampled_from([{}, {"cpu": 1.0}]),
    MOMENTS,
    st.booleans(),
    REASONS,
    st.sampled_from(["", " (a detail)"]),
)
OBSERVATIONS = st.builds(
    Observation, st.none() | VIEWS, st.sampled_from(Liveness), MOMENTS, st.none() | EXITS
)


@st.composite
def records(draw):
    state, scheduler = draw(st.sampled_from(State)), draw(st.sampled_from(["", "slurm"]))
    job = Job("1", None, "u", "h", "tiny", 1, "c", "/l", 0, state=state).noting(cluster=scheduler)
    if not state.ended:
        return replace(job, started_at=None if state is State.PENDING else draw(MOMENTS))
    status = 0 if state is State.COMPLETED else draw(st.sampled_from([1, 125, 143]))
    return replace(job, exit_status=status, reason=draw(REASONS), ended_at=draw(MOMENTS))


def is_requeue(seen):
    return bool(seen.scheduler and seen.scheduler.is_requeued)


@seeded
@given(records(), OBSERVATIONS)
def test_a_result_stands_unless_the_job_is_requeued(record, seen):
    job = reconcile(record, seen)
    if record.state.ended and not is_requeue(seen):
        assert job.state.ended
        if record.state is not State.LOST or not seen.exit:  # else it may learn its cause
            assert replace(job, accounting={}) == record


@seeded
@given(records(), st.lists(OBSERVATIONS, max_size=4))
def test_no_series_of_observations_makes_a_success(record, series):
    job = record
    for seen in series:
        job = reconcile(job, seen)
        assert (job.exit_status is not None) == job.state.ended
        if job.state is State.COMPLETED or job.exit_status == 0:
            assert record.state is job.state is State.COMPLETED


@seeded
@given(records(), st.sampled_from([Liveness.UNKNOWN, Liveness.ALIVE]), MOMENTS)
def test_what_cannot_be_reached_changes_nothing(record, launcher, moment):
    assert reconcile(record, Observation(None, launcher, moment)) == record


@seeded
@given(records(), OBSERVATIONS)
def test_a_job_ends_exactly_when_its_scheduler_says_so_or_its_launcher_is_gone(record, seen):
    has_result = record.state.ended and not is_requeue(seen)
    is_over = bool(seen.scheduler and seen.scheduler.state.ended)
    expected = has_result or is_over or seen.launcher is Liveness.GONE
    assert reconcile(record, seen).state.ended == expected


@seeded
@given(records(), OBSERVATIONS)
def test_an_observation_counts_once_and_leaves_the_jobs_identity(record, seen):
    job = reconcile(record, seen)
    assert reconcile(job, seen) == job
    assert (job.id, job.cluster, job.user, job.scheduler) == ("1", "c", "u", record.scheduler)


@seeded
@given(records())
def test_a_requeued_job_keeps_nothing_of_its_last_start(record):
    job = reconcile(record, Observation(SchedulerView(State.PENDING, "why", is_requeued=True)))
    assert (job.state, job.reason) == (State.PENDING, "why")
    assert job.started_at is job.ended_at is job.exit_status is None
