/* Finding elements' entries: in the log, or else in their shard's index file. */
#include "kernel.h"

/* Runs of consecutive elements are found a group at a time, so that their cache misses overlap. */
enum { RUN_ENTRIES = 256, GROUP_RUNS = 32, REMEMBERED_FILES = 16 };
#define GUARD_FACTOR 0x9E3779B97F4A7C15ULL

typedef struct {
    int64_t shard, start; /* `start` is where its fields start. */
    PyObject *held;       /* What the table gave: None, or (bytes or descriptor, start). */
    const char *bytes;    /* NULL unless it is in memory, and long enough. */
    int fd;               /* -1 unless it is read with system calls. */
} IndexFile;

typedef struct {
    int64_t first, count; /* Positions in the batch. */
    int64_t index;        /* Of its first element. */
    IndexFile file;
} Run;

/* What one lookup knows of the index files. */
typedef struct {
    Column *column;
    PyObject *batch; /* The indices, until the table has been shown them. */
    int room;
    IndexFile mapped[REMEMBERED_FILES];
} Files;

static int64_t field_bytes(const Column *column, int field) {
    static const int fixed[INDEX_FIELDS] = {1, 8, 8, 4, 4, 1, 0, 8};
    return field == SHAPES ? 4 * column->width : fixed[field];
}

/* The size in memory of an element with this entry, or -1 if it has an impossible shape. */
int64_t entry_value_bytes(const Column *column, const Entry *entry) {
    if (entry->ndim > (uint32_t)column->width) return -1;
    if (column->ndim >= 0) return column->element_bytes;
    int64_t bytes = PyDataType_ELSIZE(column->dtype);
    for (uint32_t axis = 0; axis < entry->ndim; axis++) {
        if (entry->dims[axis] > INT32_MAX) return -1;
        bytes = LEAST(bytes * entry->dims[axis], MAX_ELEMENT_BYTES + 1);
    }
    return bytes > MAX_ELEMENT_BYTES ? -1 : bytes;
}

/* An entry that passes its check may still have been made up. */
static bool is_possible(const Column *column, const Entry *entry) {
    int64_t bytes = entry_value_bytes(column, entry);
    if (entry->state > CLEARED || bytes < 0) return false;
    if (entry->state != WRITTEN) return !entry->length && !entry->nbytes;
    if (entry->offset < -(1LL << 62) || entry->offset > 1LL << 62) return false;
    return column->raw ? entry->length == bytes && entry->nbytes == bytes
                       : !entry->length == !bytes;
}

void make_blank(const Column *column, Entry *entry, int64_t index, uint32_t state) {
    *entry = (Entry){.index = index, .state = state};
    if (column->width) memset((char *)entry + sizeof(Entry), 0, 4 * (size_t)column->width);
}

static bool counts_as_zero(const Column *column, int64_t index) {
    const int64_t *bounds = PyArray_DATA(column->zero_bounds);
    int64_t low = 0, high = PyArray_DIM(column->zero_bounds, 0);
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (bounds[middle] <= index) low = middle + 1;
        else high = middle;
    }
    return low % 2;
}

/* Point `fields` at a run's values in its index file: 1, or 0 if it is too short, or -1. */
static inline int locate_fields(const Column *column, const Run *run, char *scratch,
                                const char **fields) {
    int64_t slot = run->index & (column->per_shard - 1);
    if (!run->file.bytes && (run->file.fd < 0 || !scratch)) return 0;
#pragma GCC unroll 8
    for (int field = 0; field < INDEX_FIELDS; field++) {
        fields[field] = NULL;
        if (column->field_starts[field] < 0) continue;
        int64_t offset =
            run->file.start + column->field_starts[field] + slot * field_bytes(column, field);
        if (run->file.bytes) {
            fields[field] = run->file.bytes + offset;
            continue;
        }
        int64_t length = run->count * field_bytes(column, field);
        ssize_t done = pread(run->file.fd, scratch, (size_t)length, offset);
        if (done < 0) return PyErr_SetFromErrno(PyExc_OSError), -1;
        if (done < length) return 0;
        fields[field] = scratch;
        scratch += length;
    }
    return 1;
}

#define LOAD(type, field)                                                                          \
    ({                                                                                             \
        type value;                                                                                \
        memcpy(&value, fields[field] + k * (int64_t)sizeof value, sizeof value);                   \
        value;                                                                                     \
    })

/* Fill a blank entry from the `k`th values of `fields`, and tell whether it passes its guard. */
static bool decode_entry(const Column *column, const char **fields, int64_t k, Entry *entry) {
    uint64_t weight = GUARD_FACTOR, sum = column->seed + (uint64_t)entry->index * weight;
#define WEIGH(number) (sum += (uint64_t)(number) * (weight *= GUARD_FACTOR))
    WEIGH(entry->state = LOAD(uint8_t, STATES));
    WEIGH(entry->checksum = LOAD(uint64_t, CHECKSUMS));
    if (!column->slotted) {
        WEIGH(entry->offset = LOAD(int64_t, OFFSETS));
        WEIGH(entry->length = LOAD(uint32_t, LENGTHS));
        WEIGH(entry->nbytes = LOAD(uint32_t, NBYTES));
    } else if (entry->state == WRITTEN) {
        int64_t slot = entry->index & (column->per_shard - 1);
        entry->offset = column->data_start + slot * column->element_bytes;
        entry->length = entry->nbytes = (uint32_t)column->element_bytes;
    }
    if (column->width) {
        WEIGH(entry->ndim = LOAD(uint8_t, NDIMS));
        memcpy((char *)entry + sizeof(Entry), fields[SHAPES] + k * 4 * column->width,
               4 * (size_t)column->width);
        for (int axis = 0; axis < column->width; axis++) WEIGH(entry->dims[axis]);
    }
    return sum == LOAD(uint64_t, GUARDS) && entry->offset >= 0;
}

static bool read_run(const Column *column, const Run *run, char *entries) {
    char scratch[RUN_ENTRIES * sizeof(AnyEntry)];
    const char *fields[INDEX_FIELDS];
    int found = locate_fields(column, run, scratch, fields);
    if (found < 0) return false;
    for (int64_t k = 0; k < run->count; k++) {
        Entry *entry = (Entry *)(entries + (run->first + k) * column->entry_bytes);
        make_blank(column, entry, run->index + k, UNWRITTEN);
        if (run->file.held != Py_None &&
            !(found && decode_entry(column, fields, k, entry) && is_possible(column, entry)))
            make_blank(column, entry, run->index + k, DAMAGED);
        if (entry->state == UNWRITTEN && counts_as_zero(column, entry->index)) entry->state = ZERO;
    }
    return true;
}

/* On the first index file that it lacks, the table is shown the batch, to fetch all at once. */
static PyObject *index_file(Column *column, int64_t shard, PyObject **batch) {
    if (*batch && !known_in(column->indexes, shard)) {
        PyObject *result = PyObject_CallMethod(column->indexes, "prepare", "(O)", *batch);
        if (!result) return NULL;
        Py_DECREF(result);
        *batch = NULL;
    }
    return from_table(column->indexes, shard);
}

static bool understand(const Column *column, IndexFile *file) {
    if (file->held == Py_None) return true;
    if (!PyTuple_Check(file->held) || PyTuple_GET_SIZE(file->held) != 2) return misuse(), false;
    if (!as_int64(PyTuple_GET_ITEM(file->held, 1), &file->start)) return false;
    if (file->start < 0 || file->start > UINT32_MAX) return true;
    PyObject *source = PyTuple_GET_ITEM(file->held, 0);
    if (!is_plain_array(source)) return (file->fd = fd_of(source)) >= 0;
    int64_t end = file->start + column->field_starts[GUARDS] + column->per_shard * 8;
    if (end <= PyArray_NBYTES((PyArrayObject *)source))
        file->bytes = PyArray_DATA((PyArrayObject *)source);
    return true;
}

/* Give a run its index file, of which it then holds a reference. */
static bool find_file(Files *files, Run *run) {
    int64_t shard = run->index >> files->column->shard_bits;
    IndexFile *known = files->mapped + (shard & (files->room - 1));
    if (known->held && known->shard == shard) {
        run->file = *known;
        return Py_INCREF(known->held), true;
    }
    run->file = (IndexFile){shard, 0, index_file(files->column, shard, &files->batch), NULL, -1};
    if (!run->file.held || !understand(files->column, &run->file)) return false;
    if (run->file.fd < 0) { /* Open files are scarce, so they are not kept. */
        Py_XDECREF(known->held);
        *known = run->file;
        Py_INCREF(known->held);
    }
    return true;
}

static void prefetch_run(const Column *column, const Run *run) {
    const char *fields[INDEX_FIELDS];
    if (!locate_fields(column, run, NULL, fields)) return;
    for (int field = 0; field < INDEX_FIELDS; field++)
        if (fields[field]) __builtin_prefetch(fields[field]);
}

/* Start loading what a lookup of this element will need, as far as the files are open. */
void prefetch_entry(const Column *column, int64_t index) {
    overlay_prefetch_slot(&column->log->overlay, column->number, index);
    Run run = {
        0, 1, index, {.held = known_in(column->indexes, index >> column->shard_bits), .fd = -1}};
    if (run.file.held && understand(column, &run.file)) prefetch_run(column, &run);
    PyErr_Clear(); /* The lookup meets it again. */
}

static bool read_group(Files *files, Run *runs, int count, char *entries) {
    bool ok = true;
    for (int k = 0; ok && k < count; k++) {
        ok = find_file(files, runs + k);
        if (ok && count > 1) prefetch_run(files->column, runs + k);
    }
    for (int k = 0; k < count; k++) {
        ok = ok && read_run(files->column, runs + k, entries);
        Py_XDECREF(runs[k].file.held);
    }
    return ok;
}

static bool continues_run(const Column *column, const Run *run, int64_t at, int64_t index) {
    return run->first + run->count == at && run->index + run->count == index &&
           run->count < RUN_ENTRIES && (index & (column->per_shard - 1));
}

/* Give the positions in the log of a few elements' entries, or 0. */
static void find_in_log(const Column *column, const Point *point, const int64_t *indices,
                        int64_t count, int64_t *positions) {
    const Overlay *overlay = &column->log->overlay;
    if (!overlay->node_count) {
        memset(positions, 0, (size_t)count * sizeof *positions);
        return;
    }
    for (int64_t k = 0; k < count; k++) overlay_prefetch_slot(overlay, column->number, indices[k]);
    const char *log = PyArray_DATA(column->log->data);
    uint32_t nodes[GROUP_RUNS];
    for (int64_t k = 0; k < count; k++)
        nodes[k] = overlay_prefetch_node(overlay, column->number, indices[k], log);
    for (int64_t k = 0; k < count; k++) overlay_prefetch_starts(overlay, column->number, nodes[k]);
    for (int64_t k = 0; k < count; k++)
        positions[k] =
            overlay_find(overlay, column->number, indices[k], column->entry_bytes, point->at.end);
    /* In a loop of their own, so that the walks of the page table overlap too. */
    for (int64_t k = 0; k < count; k++) {
        __builtin_prefetch(log + positions[k]);
        __builtin_prefetch(log + positions[k] + sizeof(Entry) - 1);
    }
}

/* Fill `entries` as of `point`, and set a bit in `states` for each state among them. If `in_log` is
 * given, it learns which come from the log. */
bool look_up(Column *column, const Point *point, const int64_t *indices, int64_t count,
             PyObject *batch, char *entries, unsigned *states, npy_bool *in_log) {
    const Log *log = column->log;
    Run runs[GROUP_RUNS];
    int run_count = 0;
    Files files;
    files.column = column;
    files.batch = batch;
    files.room = count > 1 ? REMEMBERED_FILES : 1;
    for (int k = 0; k < files.room; k++) files.mapped[k].held = NULL;
    bool ok = true;
    *states = 0;
    int64_t positions[GROUP_RUNS];
    for (int64_t k = 0; ok && k < count; k++) {
        if (k % GROUP_RUNS == 0)
            find_in_log(column, point, indices + k, LEAST(GROUP_RUNS, count - k), positions);
        int64_t index = indices[k], position = positions[k % GROUP_RUNS];
        Entry *entry = (Entry *)(entries + k * column->entry_bytes);
        if (in_log) in_log[k] = position > 0;
        if (index < 0 || index >= point->at.size) {
            make_blank(column, entry, index, UNWRITTEN);
            *states |= 1u << OUTSIDE;
        } else if (position) {
            const char *logged = PyArray_BYTES(log->data) + position;
            if (column->width) memcpy(entry, logged, (size_t)column->entry_bytes);
            else memcpy(entry, logged, sizeof(Entry)); /* A fixed size needs no call. */
            if (entry->index != index || !is_possible(column, entry))
                make_blank(column, entry, index, DAMAGED);
        } else if (run_count && continues_run(column, runs + run_count - 1, k, index)) {
            runs[run_count - 1].count++;
        } else {
            if (run_count == GROUP_RUNS) {
                ok = read_group(&files, runs, run_count, entries);
                run_count = 0;
            }
            runs[run_count++] = (Run){.first = k, .count = 1, .index = index};
        }
    }
    ok = ok && read_group(&files, runs, run_count, entries);
    for (int k = 0; k < files.room; k++) Py_XDECREF(files.mapped[k].held);
    for (int64_t k = 0; ok && k < count; k++)
        *states |= 1u << ((Entry *)(entries + k * column->entry_bytes))->state;
    return ok;
}
