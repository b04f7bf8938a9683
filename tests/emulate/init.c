/* Process 1 of the guest that bochs.sh boots. Runs /prog with the NUL-separated
 * arguments in /args, relays its output and reports how it ended. */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/io.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

/* Parallel ports for stdout and stderr: unlike a UART, they have no baud rate. */
static const unsigned short ports[2] = {0x378, 0x278};
enum { LPT_CONTROL = 2, LPT_IDLE = 0x0c, LPT_STROBE = 0x0d };

static _Noreturn void finish(const char *how, int code) {
    printf("\nguest-result %s %d\n", how, code);
    fflush(stdout);
    tcdrain(STDOUT_FILENO);
    reboot(RB_AUTOBOOT);
    _exit(1);
}

static void require(int ok, const char *what) {
    if (!ok) {
        perror(what);
        finish("error", 0);
    }
}

static char **read_args(void) {
    FILE *file = fopen("/args", "re");
    require(file != NULL, "/args");
    char **args = NULL;
    for (size_t n = 0;; n++) {
        size_t capacity = 0;
        args = realloc(args, (n + 1) * sizeof *args);
        require(args != NULL, "realloc");
        args[n] = NULL;
        if (getdelim(&args[n], &capacity, '\0', file) < 0) {
            args[n] = NULL;
            return args;
        }
    }
}

static void relay(struct pollfd *from, unsigned short port) {
    unsigned char bytes[4096];
    ssize_t n = read(from->fd, bytes, sizeof bytes);
    if (n <= 0)
        from->fd = -1;
    for (ssize_t i = 0; i < n; i++) {
        outb(bytes[i], port);
        outb(LPT_STROBE, port + LPT_CONTROL);
        outb(LPT_IDLE, port + LPT_CONTROL);
    }
}

int main(void) {
    require(mount("proc", "/proc", "proc", 0, NULL) == 0, "/proc");
    require(mount("sys", "/sys", "sysfs", 0, NULL) == 0, "/sys");
    require(mount("dev", "/dev", "devtmpfs", 0, NULL) == 0, "/dev");
    char **args = read_args();
    int out[2], err[2];
    require(pipe2(out, O_CLOEXEC) == 0 && pipe2(err, O_CLOEXEC) == 0, "pipe");

    pid_t child = fork();
    require(child >= 0, "fork");
    if (child == 0) {
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        dup2(out[1], STDOUT_FILENO);
        dup2(err[1], STDERR_FILENO);
        execv("/prog", args);
        perror(args[0]);
        _exit(126);
    }
    close(out[1]);
    close(err[1]);
    for (int i = 0; i < 2; i++)
        require(ioperm(ports[i], LPT_CONTROL + 1, 1) == 0, "ioperm");

    /* Watch the process too: one of its children may hold the pipes open. */
    int ended = (int)syscall(SYS_pidfd_open, child, 0);
    require(ended >= 0, "pidfd_open");
    struct pollfd fds[3] = {{out[0], POLLIN, 0}, {err[0], POLLIN, 0}, {ended, POLLIN, 0}};
    do {
        require(poll(fds, 3, -1) > 0, "poll");
        for (int i = 0; i < 2; i++)
            if (fds[i].revents)
                relay(&fds[i], ports[i]);
    } while (fds[0].revents || fds[1].revents);

    int status;
    require(waitpid(child, &status, 0) == child, "waitpid");
    if (WIFSIGNALED(status))
        finish("signal", WTERMSIG(status));
    finish("exit", WEXITSTATUS(status));
}
