/* In slurmstepd: the helper creates before a host's first task, and deletes when the step ends. */
#define _GNU_SOURCE
#include "vclust.h"

#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <sys/types.h>
#include <unistd.h>

#define CREATE_SECONDS 720 /* of which the helper may wait 600 for the step's other hosts */
#define PLACING_SECONDS 20
#define FIRST_SPECIAL_STEP 0xfffffff0 /* the batch script, the extern step and their like */

static int placed = -1; /* becomes readable once slurmstepd has put the first task in its cgroup */

/* A variable can give the option to any step. It counts only for those of srun. */
static bool is_ours(spank_t spank)
{
    uint32_t step;

    return spank_remote(spank) == 1 && vclust_request() &&
           !spank_get_item(spank, S_JOB_STEPID, &step) && step < FIRST_SPECIAL_STEP;
}

/* slurmstepd moves a new task through a cgroup that it tries to remove only once. A helper that
 * was started meanwhile would stay behind in that cgroup, and so the cgroup on the host. */
static void await_placing(int cancel)
{
    struct pollfd ready[] = {{.fd = placed, .events = POLLIN}, {.fd = cancel, .events = POLLIN}};

    if (placed >= 0)
        poll(ready, 2, 1000 * PLACING_SECONDS);
}

static bool create(spank_t spank, const char *helper, uint32_t node, const sigset_t *term,
                   char *fault, size_t size)
{
    char marker[MAX_MARKER], user[16], index[16], count[16];
    char handover[sizeof MARKERS + MAX_MARKER + sizeof ".handover"];
    const char *const argv[] = {helper, "step-create", marker, user, index, count, NULL};
    uint32_t nodes;
    uid_t uid;
    int error, cancel;
    bool is_done;

    if (!vclust_marker_name(spank, marker) || spank_get_item(spank, S_JOB_UID, &uid) ||
        spank_get_item(spank, S_JOB_NNODES, &nodes)) {
        snprintf(fault, size, "at the stage marker: Slurm does not describe the step");
        return false;
    }
    if ((error = vclust_marker_write(marker))) {
        snprintf(fault, size, "at the stage marker: " MARKERS ": %s", strerror(error));
        return false;
    }
    snprintf(user, sizeof user, "%" PRIu32, (uint32_t)uid);
    snprintf(index, sizeof index, "%" PRIu32, node);
    snprintf(count, sizeof count, "%" PRIu32, nodes);
    snprintf(handover, sizeof handover, MARKERS "/%s.handover", marker);
    spank_setenv(spank, "VCLUST_HANDOVER", handover, 1);
    cancel = signalfd(-1, term, SFD_CLOEXEC);
    await_placing(cancel);
    is_done = vclust_helper_run(argv, vclust_request(), CREATE_SECONDS, cancel, fault, size);
    if (cancel >= 0)
        close(cancel);
    return is_done;
}

int slurm_spank_init_post_opt(spank_t spank, int count, char *arguments[])
{
    (void)count;
    (void)arguments;
    if (is_ours(spank))
        placed = eventfd(0, EFD_CLOEXEC);
    return ESPANK_SUCCESS;
}

int slurm_spank_task_post_fork(spank_t spank, int count, char *arguments[])
{
    (void)spank;
    (void)count;
    (void)arguments;
    if (placed >= 0)
        eventfd_write(placed, 1);
    return ESPANK_SUCCESS;
}

static bool is_cancelled(void)
{
    sigset_t pending;

    return sigpending(&pending) == 0 && sigismember(&pending, SIGTERM) == 1;
}

int slurm_spank_task_init_privileged(spank_t spank, int count, char *arguments[])
{
    char fault[768];
    sigset_t term, before;
    uint32_t node;
    bool is_done;
    int task;

    if (!is_ours(spank) || spank_get_item(spank, S_TASK_ID, &task) || task != 0 ||
        spank_get_item(spank, S_JOB_NODEID, &node))
        return ESPANK_SUCCESS;
    /* TERM ends nothing here: Slurm 22.05 blocks it, and 24.11 catches it. So it is watched for,
     * or a cancelled job would have to wait for its KILL. */
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    sigprocmask(SIG_BLOCK, &term, &before);
    is_done = create(spank, vclust_helper_path(count, arguments), node, &term, fault, sizeof fault);
    if (is_cancelled())
        _exit(1);
    if (!is_done) {
        slurm_error("vclust set-up failed on node %" PRIu32 " %s", node, fault);
        _exit(1); /* This is the task's process. Slurm would ignore an optional plugin's error. */
    }
    sigprocmask(SIG_SETMASK, &before, NULL);
    return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int count, char *arguments[])
{
    char marker[MAX_MARKER];

    if (is_ours(spank) && vclust_marker_name(spank, marker) && vclust_marker_exists(marker))
        vclust_helper_delete(vclust_helper_path(count, arguments), marker);
    return ESPANK_SUCCESS;
}
