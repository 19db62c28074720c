#include "simgpu.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void append(const char *function, const char *remark) {
    const char *path = getenv("SIMGPU_TRACE");
    FILE *file = path ? fopen(path, "ae") : NULL;
    if (!file) return;
    fprintf(file, "%d %s%s\n", getpid(), function, remark);
    fclose(file);
}

void trace(const char *function) { append(function, ""); }

void unsupported(const char *function) {
    append(function, " UNSUPPORTED");
    /* Some TensorFlow operations ignore a failed launch and return wrong values. */
    if (strstr(function, "Launch")) die("a kernel was launched, and none can run here");
}

void die(const char *why) {
    fprintf(stderr, "simulated GPU: %s\n", why);
    abort();
}
