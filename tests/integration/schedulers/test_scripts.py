"""Each script runs under `sbatch` and under `vclust batch -E`, and must see the same."""

import re
import signal

import pytest

from tests.support.lab.fixtures import lab_with
from tests.support.lab.profiles import Setting
from tests.support.user import eventually

WAYS = {"sbatch": "sbatch --parsable -n1 {} job.sh", "vclust": "vclust batch {} -E job.sh host"}
SHARED = "-p debug --mem 500"  # so that both jobs run at once
IDLE = "while :; do sleep 100 & wait; done"  # a signal may reach sleep before it reaches the shell
# These tell which job it is, and where and when it runs.
OF_ONE_JOB = re.compile(
    r"VCLUST_\w+|HOSTNAME|SLURMD_NODENAME|SLURM_(JOB_?ID|(JOB_)?NODELIST|TASK_PID|TOPOLOGY_ADDR"
    r"|NODE_ALIASES|STEPMGR|JOB_(START|END)_TIME|GTIDS)"
)


@pytest.fixture(params=["plain", pytest.param("production", marks=pytest.mark.slow)])
def lab(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cgroup", pytest.param("linuxproc", marks=pytest.mark.slow)])
def tracked(request):
    """With the first, Slurm signals only a step's tasks, and with the second all their processes.

    Neither has a private /tmp, which Slurm 22.05 removes at any signal to a job's steps.
    """
    if request.param == "cgroup":
        yield request.getfixturevalue("plain")
        return
    with lab_with(Setting("tracker", "ProctrackType=proctrack/linuxproc")) as lab:
        yield lab


def submit(lab, script, options="", before="", through=""):
    """Submit it both ways, each from a directory of its own. Return the ids by directory."""
    lab.sh("rm -rf sbatch vclust; mkdir -p sbatch/sub vclust/sub")
    for way in WAYS:
        lab.write(f"{way}/job.sh", script)
    options = f"{'-p debug' if '--mem' in options else SHARED} {options}"
    return {
        way: lab.out(f"cd {way}; {before}\n{through} {command.format(options)}")
        for way, command in WAYS.items()
    }


def seen(lab, jobs):
    """What the jobs have written, by file, once they have ended. Both must agree."""
    eventually(lambda: not lab.out("squeue -h"), 90)
    found = []
    for way, job in jobs.items():
        files = [it for it in (lab.home / way).rglob("*") if it.is_file() and it.name != "job.sh"]
        names = (
            re.sub(f"(?<=-)0*{job}", "ID", str(it.relative_to(lab.home / way))) for it in files
        )
        texts = (file.read_text().replace(f"/{way}", "/WAY") for file in files)
        found.append(dict(zip(names, texts, strict=True)))
    assert found[0].keys() == found[1].keys()
    for name, text in found[0].items():
        assert found[1][name].splitlines() == text.splitlines(), name
    return found[0]


def await_file(lab, name):
    eventually(lambda: all((lab.home / way / name).exists() for way in WAYS), 60)


@pytest.mark.parametrize(
    "options", ["", "--export=KEPT,NEW=1,PATH=/usr/bin", "-c2 --mem-per-cpu=300"]
)
def test_the_environment(lab, options):
    before = """
        unset LANG; export KEPT='two words
        and a line' EMPTY= PYTHONHASHSEED=1 OLDPWD=/; module() { echo "loaded $1"; }
        export -f module"""
    script = "#!/bin/bash\n#SBATCH -o out\ncat /proc/$$/environ >../env-${PWD##*/}; module gcc\n"
    jobs = submit(lab, script, options, before, through="env odd-name.1=x")
    eventually(lambda: not lab.out("squeue -h"), 90)
    views = []
    for way in jobs:
        text = (lab.home / f"env-{way}").read_text().replace(f"alice/{way}", "alice/WAY")
        pairs = (entry.partition("=") for entry in text.split("\0") if entry)
        views.append({k: v for k, _, v in pairs if not OF_ONE_JOB.fullmatch(k) and k != "_"})
    if "export" in options:  # the script must find vclust
        assert [it.pop("PATH") for it in views] == ["/usr/bin", "/usr/bin:/opt/vclust/bin"]
    assert views[0] == views[1]
    assert views[0]["KEPT"].startswith("two words\n")
    # With --export, Slurm starts from a login's environment, which may have a `module` of its own.
    assert (lab.out("cat vclust/out") == "loaded gcc") == ("export" not in options)


def test_directory_umask_limits_signals_and_streams(lab):
    script = """#!/bin/bash
#SBATCH -o out-%j-%x-%u-%4j-%%.txt -e errors --chdir=sub -i ../job.sh
pwd; umask; ulimit -aS; ulimit -aH; nice; ls /proc/self/fd; head -1; test -x "$0" && echo program
grep -E '^Sig(Blk|Ign)' /proc/self/status; srun bash -c 'umask; ulimit -n; pwd'; echo oops >&2
"""
    files = seen(lab, submit(lab, script, before="umask 027; ulimit -Sn 300 -s 4000"))
    assert sorted(files) == ["sub/errors", "sub/out-ID-job.sh-alice-ID-%.txt"]
    assert "0027\n300\n" in files["sub/out-ID-job.sh-alice-ID-%.txt"]


def test_an_array_and_its_statuses(lab):
    script = """#!/bin/sh
#SBATCH --array=2-4:2 -o task-%A_%a
env | grep ^SLURM_ARRAY_TASK | sort; exit $SLURM_ARRAY_TASK_ID
"""
    jobs = submit(lab, script)
    assert sorted(seen(lab, jobs)) == ["task-ID_2", "task-ID_4"]
    for job in jobs.values():
        assert " ExitCode=4:0" in lab.out(f"scontrol show job {job}_4")


def test_steps_run_side_by_side_in_a_job_that_vclust_has_sized(lab):
    step = (
        'srun -n1 --exact sh -c "touch ../$n; until [ -e ../one -a -e ../two ]; do sleep .1; done"'
    )
    lab.write("both.sh", f"cd sub; for n in one two; do {step} & done; wait")
    lab.sh(
        "rm -f one two; mkdir -p sub; timeout 60 vclust batch -W -E both.sh --mem-per-cpu 1G host:2"
    )


# The script's child and its step say which of these reach them. Each signal is sent once.
NAMES = ["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "XCPU"]
LISTENER = f"""#!/usr/bin/python3
import os, signal, subprocess, sys, time
role = sys.argv[1] if sys.argv[1:] else "script"
def say(number, _):
    os.write(log, signal.Signals(number).name[3:].encode() + b" ")
for name in {NAMES}:
    signal.signal(signal.Signals["SIG" + name], say)
log = os.open(role, os.O_WRONLY | os.O_CREAT)
others = [] if sys.argv[1:] else [
    subprocess.Popen(["/usr/bin/python3", "job.sh", "child"]),
    subprocess.Popen(["srun", "-Q", "/usr/bin/python3", "job.sh", "step"], start_new_session=True),
]
while not os.path.exists("../go"):
    time.sleep(0.05)
for other in others:
    other.wait()
"""


@pytest.mark.parametrize(
    ("how", "hearers"),
    [("", ["step"]), ("--batch", ["script"]), ("--full", ["script", "child"])],
)
def test_who_gets_a_signal_and_how_often(tracked, how, hearers):
    tracked.sh("rm -f go")
    jobs = submit(tracked, LISTENER, "-o /dev/null")
    for role in ("child", "step"):
        await_file(tracked, role)
    for name in NAMES:
        tracked.sh(f"scancel {how} --signal={name} {' '.join(jobs.values())}")
        files = [tracked.home / way / role for way in WAYS for role in hearers]
        eventually(lambda files=files, name=name: all(name in it.read_text() for it in files))
    tracked.sh("touch go")
    heard = {role: text.split() for role, text in seen(tracked, jobs).items() if text}
    assert heard == dict.fromkeys(hearers, NAMES)
    assert tracked.job(jobs["vclust"])["state"] == "completed"


@pytest.mark.parametrize("work", ["sleep 3", ":"])
def test_a_cancelled_script_gets_one_term_and_time_to_use_it(tracked, work):
    script = f"#!/bin/bash\ntrap 'echo term >>log; {work}; echo saved >>log; exit 0' TERM\n"
    jobs = submit(tracked, f"{script}touch up; {IDLE}", "-o /dev/null")
    await_file(tracked, "up")
    tracked.sh(f"scancel {' '.join(jobs.values())}")
    assert seen(tracked, jobs)["log"] == "term\nsaved\n"
    assert tracked.job(jobs["vclust"])["state"] == "cancelled"


def test_a_cancelled_script_that_exits_with_0_is_no_success_while_slurm_is_away(plain):
    away = "[ ! -e ~/away ] || { touch ~/asked; sleep 2; "
    away += 'echo "Unable to contact slurm controller" >&2; exit 1; }'
    path = plain.shadow("away.d/scontrol", f'{away}\nexec /usr/bin/scontrol "$@"')
    plain.write("quits.sh", "trap 'exit 0' TERM; touch away; until [ -e quit ]; do sleep .1; done")
    job = plain.out(f"rm -f away quit; {path} vclust batch -E quits.sh host")
    eventually((plain.home / "away").exists, 60)
    plain.sh(f"rm -f asked; scancel {job}; until [ -e asked ]; do sleep .1; done; touch quit")
    assert plain.json(f"vclust wait --json {job}", status=143)["state"] == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "log"), [("USR2", "step\nscript goes on\n"), ("B:TERM", "script\n")]
)
def test_slurms_own_warning(lab, option, log):
    """slurmctld looks at limits twice a minute."""
    script = f"""#!/bin/bash
[[ $1 != step ]] || {{ trap 'echo step >>log; exit' USR2; touch up; {IDLE}; }}
trap 'echo script >>log; exit' TERM
srun "$0" step & wait; echo script goes on >>log
"""
    jobs = submit(lab, script, f"-o /dev/null -t 10 --signal={option}@120")
    await_file(lab, "up")
    for job in jobs.values():
        lab.as_root(f"scontrol update job {job} TimeLimit=2")
    assert seen(lab, jobs)["log"] == log


@pytest.mark.slow
@pytest.mark.parametrize(("option", "heard"), [("", "TERM"), ("--signal=USR1", "USR1")])
def test_preemption_warns_a_step_and_leaves_the_script_its_grace_time(option, heard):
    script = f"""#!/bin/bash
if [[ $1 = step ]]; then
    for name in TERM USR1; do trap "echo $name >>log; exit" $name; done
    touch up; {IDLE}
fi
srun "$0" step; sleep 2; echo script goes on >>log
"""
    words = "PreemptType=preempt/partition_prio PreemptMode=CANCEL"
    preempting = Setting("preempting", f"{words} SlurmctldParameters=preempt_send_user_signal")
    with lab_with(preempting) as lab:
        lab.as_root("scontrol update partition=main PriorityTier=2")
        lab.as_root("scontrol update partition=debug GraceTime=60")
        jobs = submit(lab, script, f"-o /dev/null {option}")
        await_file(lab, "up")
        lab.sh("sbatch -N3 --exclusive -o /dev/null --wrap true")
        assert seen(lab, jobs)["log"] == f"{heard}\nscript goes on\n"


@pytest.mark.parametrize(
    "number", [signal.SIGUSR2, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_a_warning_reaches_commands_and_steps_and_spares_the_cluster(lab, number):
    """`scancel --batch --signal=URG` plays slurmctld's part."""
    script = f"""#SBATCH --signal={number.name}@120 -t 10 {SHARED.replace("500", "900")} -o out
vclust service start kept -- sleep 100
vclust run -- sh -c 'echo in; exec sleep 100' >ins & run=$!
srun --overlap -n1 sh -c 'touch up; exec sleep 100'; echo step $?; wait $run; echo run $?
vclust run -- pidof sleep | wc -l
"""
    lab.write("warned.sh", script)
    job = lab.out("rm -f up ins; vclust batch -E warned.sh tiny,host")
    eventually(lambda: lab.out("ls up; cat ins", status=None).count("\n") == 2, 90)
    lab.sh(f"scancel --batch --signal=URG {job}; vclust wait {job}")
    said = re.findall(r"^(?:step |run |)[0-9]+$", lab.out("cat out"), re.M)
    assert said == [f"step {128 + number}", f"run {128 + number}", "2"]


def test_no_signal_to_the_steps_ends_a_vm_or_the_jobs_etcd(tracked):
    job = tracked.out("vclust alloc -d -N1 tiny,host")
    tracked.sh("vclust key put kept yes")
    traps = "; ".join(f"trap 'echo {name}' {name}" for name in NAMES)
    client = tracked.start(f'vclust run -- sh -c "{traps}; echo in; until read x; do :; done"')
    for name in ("in", *NAMES):
        tracked.sh(":" if name == "in" else f"scancel --signal={name} {job}")
        assert {client.stdout.readline() for _ in "01"} == {f"vm{n}: {name}\n" for n in "01"}
    assert tracked.finish(client, feed="\n").stdout == ""
    assert tracked.out("vclust key get kept") == "yes"
    tracked.sh(f"vclust cancel {job}")


def test_a_script_in_a_vm_is_told_of_its_job(lab):
    lab.write("guest.sh", "echo $SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_SUBMIT_DIR $SLURM_JOBID")
    job = lab.out("vclust batch -W -b guest.sh -o out tiny")
    assert lab.out("tail -1 out") == f"{job} guest.sh /home/alice"
