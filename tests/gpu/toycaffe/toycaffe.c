/* A made-up library that, like Caffe, takes GPU memory straight from cudaMalloc and has no setting to limit that. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int cudaMalloc(void **pointer, size_t size);
int cudaMemGetInfo(size_t *free_bytes, size_t *total);

/* Takes that many MiB, 64 at a time and slowly, as a net that is being set up does. Returns CUDA's error. */
int toycaffe_grow(int mebibytes) {
    int error = 0;
    for (int taken = 0; taken < mebibytes && !error; taken += 64) {
        void *blob;
        error = cudaMalloc(&blob, 64 << 20);
        usleep(50000);
    }
    return error;
}

/* Sizes a cache by the free memory, as a server does. Returns its MiB, or 0 if that was refused. */
int toycaffe_take_most(void) {
    size_t free_bytes, total;
    void *cache;
    if (cudaMemGetInfo(&free_bytes, &total) || cudaMalloc(&cache, free_bytes / 10 * 9)) return 0;
    return free_bytes / 10 * 9 >> 20;
}

/* Usage: toycaffe-train {MEBIBYTES,most} EXIT_CODE */
int main(int count, char **arguments) {
    if (count != 3) return 1;
    if (!strcmp(arguments[1], "most")) {
        printf("took %d MiB\n", toycaffe_take_most());
    } else if (toycaffe_grow(atoi(arguments[1]))) {
        puts("out of memory");
        return 1;
    }
    puts("trained");
    usleep(500000);
    return atoi(arguments[2]);
}
