/* Runs the setup helper: with no shell, nothing of the job's environment, and a deadline. */
#define _GNU_SOURCE
#include "vclust.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Well below the 60 s after which Slurm takes a step for unkillable, and drains its node. */
#define DELETE_SECONDS 25

const char *vclust_helper_path(int count, char *arguments[])
{
    for (int index = 0; index < count; index++)
        if (strncmp(arguments[index], "helper=/", 8) == 0)
            return arguments[index] + 7;
    return "/opt/vclust/bin/vclust-setup";
}

/* Slurm has by now set the limits that the user's shell had. Root must not run under those. */
static void lift_limits(void)
{
    static const int kinds[] = {RLIMIT_AS,    RLIMIT_CPU,    RLIMIT_DATA,
                                RLIMIT_FSIZE, RLIMIT_NOFILE, RLIMIT_NPROC};
    struct rlimit limit;

    for (size_t index = 0; index < sizeof kinds / sizeof *kinds; index++)
        if (getrlimit(kinds[index], &limit) == 0) {
            limit.rlim_cur = limit.rlim_max;
            setrlimit(kinds[index], &limit);
        }
    if (getrlimit(RLIMIT_STACK, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max < (8 << 20) ? limit.rlim_max : (8 << 20);
        setrlimit(RLIMIT_STACK, &limit);
    }
    limit.rlim_cur = limit.rlim_max = 0; /* a core would hold etcd's password */
    setrlimit(RLIMIT_CORE, &limit);
}

static void close_the_rest(void)
{
#ifdef SYS_close_range
    if (syscall(SYS_close_range, 3, ~0U, 0) == 0)
        return;
#endif
    for (int fd = 3; fd < 65536; fd++)
        close(fd);
}

/* Of slurmstepd's own variables, those that the helper needs to ask Slurm about this node. */
static void keep_variables(char *kept[2])
{
    size_t count = 0;

    for (char **entry = environ; entry && *entry && count < 2; entry++)
        if (strncmp(*entry, "SLURM_CONF=", 11) == 0 || strncmp(*entry, "SLURMD_NODENAME=", 16) == 0)
            kept[count++] = *entry;
}

static _Noreturn void become_helper(const char *const argv[], int input, int output, pid_t parent)
{
    char *environment[3] = {NULL};
    sigset_t none;

    /* Above 2 first, in case slurmstepd has closed one of those. */
    input = fcntl(input, F_DUPFD, 3);
    output = fcntl(output, F_DUPFD, 3);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (dup2(input, 0) < 0 || dup2(output, 1) < 0 || dup2(output, 2) < 0 || chdir("/") ||
        syscall(SYS_setresuid, 0, 0, 0) || syscall(SYS_setresgid, 0, 0, 0) ||
        syscall(SYS_setgroups, 0, NULL) || prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
        _exit(126);
    close_the_rest();
    lift_limits();
    keep_variables(environment);
    execve(argv[0], (char *const *)argv, environment);
    _exit(127);
}

static time_t now(void)
{
    struct timespec moment;

    clock_gettime(CLOCK_MONOTONIC, &moment);
    return moment.tv_sec;
}

/* Keeps the beginning of what it says. False if the deadline or `interrupt` comes before its end. */
static bool listen_to(int fd, int interrupt, time_t deadline, char *text, size_t size)
{
    struct pollfd ready[] = {{.fd = fd, .events = POLLIN}, {.fd = interrupt, .events = POLLIN}};
    char piece[512];
    size_t used = 0;

    for (time_t left; (left = deadline - now()) > 0;) {
        ssize_t got;

        if (poll(ready, 2, 1000 * (int)left) <= 0)
            continue;
        if (ready[1].revents)
            break;
        got = read(fd, piece, sizeof piece);
        if (got == 0)
            return true;
        for (ssize_t index = 0; index < got && used + 1 < size; index++)
            text[used++] = (unsigned char)piece[index] < ' ' ? ' ' : piece[index];
        text[used] = '\0';
    }
    return false;
}

bool vclust_helper_run(const char *const argv[], const char *input, int seconds, int interrupt,
                       char *fault, size_t size)
{
    int ends[2] = {-1, -1}, status = -1, request = memfd_create("request", MFD_CLOEXEC);
    ssize_t length = (ssize_t)strlen(input);
    pid_t parent = getpid(), child = -1;
    bool in_time;

    fault[0] = '\0';
    if (request < 0 || pwrite(request, input, (size_t)length, 0) != length ||
        pipe2(ends, O_CLOEXEC) || (child = fork()) < 0) {
        snprintf(fault, size, "at the stage start: %s", strerror(errno));
        goto done;
    }
    if (child == 0)
        become_helper(argv, request, ends[1], parent);
    close(ends[1]);
    ends[1] = -1;
    in_time = listen_to(ends[0], interrupt, now() + seconds, fault, size);
    if (!in_time)
        kill(child, SIGKILL);
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    if (!in_time)
        snprintf(fault, size, "at the stage helper: it did not finish within %d s", seconds);
    else if (status && !fault[0] && WIFEXITED(status) && WEXITSTATUS(status) >= 126)
        snprintf(fault, size, "at the stage start: cannot run %s", argv[0]);
    else if (status && !fault[0])
        snprintf(fault, size, "at the stage helper: it ended with wait status %d", status);
done:
    for (int index = 0; index < 2; index++)
        if (ends[index] >= 0)
            close(ends[index]);
    if (request >= 0)
        close(request);
    return status == 0;
}

void vclust_helper_delete(const char *helper, const char *marker)
{
    const char *const argv[] = {helper, "step-delete", marker, NULL};
    char fault[768];

    if (!vclust_helper_run(argv, "", DELETE_SECONDS, -1, fault, sizeof fault))
        slurm_info("vclust: step %s is not released yet: %s", marker, fault);
}
