/* Preloaded into a daemon: its reads of the disk tier hang or fail while a flag file exists. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t preadv(int file, const struct iovec *vectors, int count, off_t offset) {
    while (access(getenv("HANG_FLAG"), F_OK) == 0) usleep(10000);
    if (access(getenv("FAIL_FLAG"), F_OK) == 0) return errno = EIO, -1;
    return preadv2(file, vectors, count, offset, 0);
}
