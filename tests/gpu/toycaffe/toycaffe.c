/* A made-up library that, like Caffe, takes GPU memory straight from cudaMalloc and has no setting to limit that. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int cudaMalloc(void **pointer, size_t size);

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

/* Usage: toycaffe-train MEBIBYTES EXIT_CODE */
int main(int count, char **arguments) {
    if (count != 3 || toycaffe_grow(atoi(arguments[1]))) return 1;
    puts("trained");
    usleep(500000);
    return atoi(arguments[2]);
}
