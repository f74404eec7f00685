/* Getting planned bytes into their targets, and hashing them there while they are in the cache.
 *
 * A disk is quick only with many requests in its queue. So each batch is gone over twice: first
 * what is in memory is taken and the rest is asked for, and then the rest is waited for.
 */
#include "kernel.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/uio.h>

enum {
    BATCH_PIECES = 1024,
    BATCH_BYTES = 16 << 20,
    RUN_PIECES = 128,  /* Neighbours in a file are read in one call, */
    GAP_BYTES = 128,   /* with at most this much between two of them. */
    AHEAD = 2,         /* How many pieces ahead memory is prefetched, */
    FAR_AHEAD = 12,    /* and how many ahead its address is translated. */
    GRANULE_BYTES = 64 << 10,
    TASK_BYTES = 1 << 20,
    MAX_TASKS = 256,
    MAX_THREADS = 8,
};

typedef enum { DONE, WOULD_WAIT, ENDED } Outcome;

typedef struct {
    Piece *pieces;
    bool checked, *always_waits;
    int64_t task_starts[MAX_TASKS + 1];
    int task_count, thread_count, next_task, error;
} Job;

#define SHARED(variable) __atomic_load_n(&(variable), __ATOMIC_RELAXED)
#define SHARE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELAXED)

static Outcome try_read(Job *job, int fd, struct iovec *parts, int count, int64_t offset,
                        int64_t length) {
#ifdef RWF_NOWAIT
    if (SHARED(*job->always_waits)) return WOULD_WAIT;
    ssize_t done = preadv2(fd, parts, count, offset, RWF_NOWAIT);
    if (done == length) return DONE;
    if (done < 0 && errno != EAGAIN) SHARE(*job->always_waits, true);
#endif
    return WOULD_WAIT;
}

static Outcome read_fully(Job *job, int fd, struct iovec *parts, int count, int64_t offset) {
    while (count) {
        ssize_t done = count == 1 ? pread(fd, parts->iov_base, parts->iov_len, offset)
                                  : preadv(fd, parts, count, offset);
        if (done < 0 && errno == EINTR) continue;
        if (done < 0) SHARE(job->error, errno);
        if (done <= 0) return ENDED;
        offset += done;
        for (; count && (size_t)done >= parts->iov_len; parts++, count--)
            done -= (ssize_t)parts->iov_len;
        if (count)
            *parts = (struct iovec){(char *)parts->iov_base + done, parts->iov_len - (size_t)done};
    }
    return DONE;
}

static void check(const Job *job, Piece *piece) {
    piece->failed =
        job->checked && hasher->whole(piece->target, (size_t)piece->length, 0) != piece->checksum;
}

/* One piece of more than CHUNK_BYTES. */
static Outcome fetch_long(Job *job, Piece *piece, bool waits) {
    HashState state;
    hasher->start(&state);
    for (int64_t at = 0; at < piece->length; at += CHUNK_BYTES) {
        int64_t length = LEAST(CHUNK_BYTES, piece->length - at);
        struct iovec part = {piece->target + at, (size_t)length};
        Outcome outcome = DONE;
        if (piece->origin == FROM_MEMORY)
            hasher->copy(part.iov_base, piece->memory + at, (size_t)length);
        else if (waits) outcome = read_fully(job, piece->fd, &part, 1, piece->offset + at);
        else outcome = try_read(job, piece->fd, &part, 1, piece->offset + at, length);
        if (outcome != DONE) return outcome;
        if (job->checked) hasher->add(&state, piece->target + at, (size_t)length);
    }
    piece->failed = job->checked && hasher->finish(&state) != piece->checksum;
    return DONE;
}

static int64_t end_of(const Piece *piece) { return piece->offset + piece->length; }

static int64_t run_length(const Piece *run, int64_t most) {
    int64_t count = 1;
    for (; count < LEAST(most, RUN_PIECES); count++) {
        const Piece *next = run + count;
        int64_t gap = next->offset - end_of(next - 1);
        if (!next->is_pending || next->fd != run->fd || gap < 0 || gap > GAP_BYTES ||
            end_of(next) - run->offset > CHUNK_BYTES)
            break;
    }
    return count;
}

static Outcome read_run(Job *job, Piece *run, int64_t count, bool waits) {
    if (run->length > CHUNK_BYTES) return fetch_long(job, run, waits);
    char unwanted[GAP_BYTES];
    struct iovec parts[2 * RUN_PIECES];
    int part_count = 0;
    for (int64_t k = 0; k < count; k++) {
        int64_t gap = k ? run[k].offset - end_of(run + k - 1) : 0;
        if (gap) parts[part_count++] = (struct iovec){unwanted, (size_t)gap};
        if (k && !gap && run[k - 1].target + run[k - 1].length == run[k].target)
            parts[part_count - 1].iov_len += (size_t)run[k].length;
        else parts[part_count++] = (struct iovec){run[k].target, (size_t)run[k].length};
    }
    int64_t length = end_of(run + count - 1) - run->offset;
    Outcome outcome = waits ? read_fully(job, run->fd, parts, part_count, run->offset)
                            : try_read(job, run->fd, parts, part_count, run->offset, length);
    for (int64_t k = 0; outcome == DONE && k < count; k++) check(job, run + k);
    return outcome;
}

static void read_pending(Job *job, Piece *pieces, int64_t count, bool waits) {
    for (int64_t k = 0, length; k < count; k += length) {
        Piece *run = pieces + k;
        length = run->is_pending ? run_length(run, count - k) : 1;
        if (!run->is_pending) continue;
        Outcome outcome = read_run(job, run, length, waits);
        if (outcome == ENDED && length > 1) /* Its first pieces may be whole. */
            outcome = read_run(job, run, length = 1, waits);
        if (outcome == WOULD_WAIT) {
#ifdef POSIX_FADV_WILLNEED
            int64_t bytes = LEAST(BATCH_BYTES, end_of(run + length - 1) - run->offset);
            posix_fadvise(run->fd, run->offset, bytes, POSIX_FADV_WILLNEED);
#endif
            continue;
        }
        for (int64_t j = 0; j < length; j++) run[j].is_pending = false;
        run->failed |= outcome == ENDED;
    }
}

/* Page faults would ask the disk for one thing at a time. */
static void request_cold_pages(const Piece *pieces, int64_t count) {
    uintptr_t start = 0, stop = 0;
    for (int64_t k = 0; k <= count; k++) {
        if (k < count && !pieces[k].may_be_cold) continue;
        uintptr_t map = k < count ? (uintptr_t)pieces[k].memory - (uintptr_t)pieces[k].offset : 0;
        uintptr_t first = k < count ? map + (uintptr_t)(pieces[k].offset & -GRANULE_BYTES) : 0;
        if (first < start || first > stop || stop - start >= TASK_BYTES) {
            if (stop) madvise((void *)start, stop - start, MADV_WILLNEED);
            start = first;
        }
        if (k < count)
            stop = map + (uintptr_t)((end_of(pieces + k) + GRANULE_BYTES - 1) & -GRANULE_BYTES);
    }
}

static void fetch_batch(Job *job, Piece *pieces, int64_t count) {
    for (int64_t k = 0; k < count; k++) pieces[k].is_pending = pieces[k].origin == FROM_FILE;
    if (count > 1) {
        request_cold_pages(pieces, count);
        read_pending(job, pieces, count, false);
    }
    for (int64_t k = 0; k < count; k++) {
        Piece *piece = pieces + k;
        if (k + FAR_AHEAD < count) __builtin_prefetch(piece[FAR_AHEAD].memory);
        if (k + AHEAD < count && piece[AHEAD].memory)
            prefetch_start(piece[AHEAD].memory, piece[AHEAD].length);
        if (piece->origin == FROM_MEMORY && piece->length > CHUNK_BYTES) {
            fetch_long(job, piece, true);
        } else if (piece->origin == FROM_MEMORY) {
            hasher->copy(piece->target, piece->memory, (size_t)piece->length);
            check(job, piece);
        } else if (piece->origin == IN_PLACE) {
            check(job, piece);
        } else if (piece->origin == ZEROS) {
            memset(piece->target, 0, (size_t)piece->length);
        } else if (piece->origin == LOST) {
            piece->failed = true;
        }
    }
    read_pending(job, pieces, count, true);
}

static void fetch_range(Job *job, int64_t first, int64_t stop) {
    while (first < stop) {
        int64_t count = 0, bytes = 0;
        while (first + count < stop && count < BATCH_PIECES && bytes < BATCH_BYTES)
            bytes += job->pieces[first + count++].length;
        fetch_batch(job, job->pieces + first, count);
        first += count;
    }
}

static void *work(void *argument) {
    Job *job = argument;
    /* Tasks in hand at once lie far apart, or the threads would fault in the same huge pages. */
    int stride = (job->task_count + job->thread_count - 1) / job->thread_count, turn;
    while ((turn = __atomic_fetch_add(&job->next_task, 1, __ATOMIC_RELAXED)) <
           stride * job->thread_count) {
        int task = turn % job->thread_count * stride + turn / job->thread_count;
        if (task < job->task_count)
            fetch_range(job, job->task_starts[task], job->task_starts[task + 1]);
    }
    return NULL;
}

/* Threads last for one call, so a forked child never waits for one that it lacks. */
static void fetch_on_threads(Job *job, int64_t count, int64_t bytes, int threads) {
    int64_t task_bytes = MOST(TASK_BYTES, LEAST(BATCH_BYTES, bytes / (4 * threads))), taken = 0;
    task_bytes = MOST(task_bytes, bytes / (MAX_TASKS - 1) + 1);
    job->task_starts[job->task_count = 0] = 0;
    for (int64_t k = 0; k < count; k++) {
        taken += job->pieces[k].length;
        if (taken >= task_bytes || k + 1 == count) {
            job->task_starts[++job->task_count] = k + 1;
            taken = 0;
        }
    }
    job->next_task = 0;
    job->thread_count = LEAST(LEAST(threads, MAX_THREADS), job->task_count);
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    while (started + 1 < job->thread_count && !pthread_create(helpers + started, NULL, work, job))
        started++;
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    work(job);
    while (started) pthread_join(helpers[--started], NULL);
}

/* Fill each piece's target, or mark it as failed. Return 0, or the errno of a failed read. */
int fetch_all(Piece *pieces, int64_t count, bool checked, int threads, bool *always_waits) {
    Job job;
    job.pieces = pieces;
    job.checked = checked;
    job.always_waits = always_waits;
    job.error = 0;
    int64_t bytes = 0;
    for (int64_t k = 0; k < count; k++) bytes += pieces[k].length;
    if (threads > 1 && count > 1 && bytes >= 2 * TASK_BYTES)
        fetch_on_threads(&job, count, bytes, threads);
    else fetch_range(&job, 0, count);
    return job.error;
}
