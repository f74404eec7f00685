/* The checked read. With the GIL, this finds where each value lies; fetch.c then gets the bytes. */
#include "kernel.h"

/* A wave is what is planned at once. It keeps its files open, so their number is bounded too. */
enum { WAVE_PIECES = 8192, REMEMBERED_SHARDS = 256, GRANULE_BITS = 16, QUICK_BYTES = 64 << 10 };
enum { SMALL_BATCH_BYTES = 1 << 20 };

typedef struct {
    int64_t number;
    PyObject *map, *reader; /* NULL until asked for. A map is None or (bytes, touched granules). */
    int fd;
    char *bytes, *touched;
    int64_t mapped_bytes; /* How many of `bytes` there are, and `touched` covers. */
} Shard;

typedef struct {
    Column *column;
    bool mapped;
    PyObject *held; /* A list that keeps the maps and files alive; NULL for a single value. */
    int open_files;
} Plan;

static bool hold(Plan *plan, PyObject **place, PyObject *object) {
    if (!object) return false;
    if (!plan->held) {
        Py_XSETREF(*place, object);
        return true;
    }
    int failed = PyList_Append(plan->held, object);
    Py_DECREF(object);
    *place = failed ? NULL : object;
    return !failed;
}

static PyArrayObject *part_of(PyObject *map, int part) {
    bool is_pair = PyTuple_Check(map) && PyTuple_GET_SIZE(map) == 2;
    PyObject *array = is_pair ? PyTuple_GET_ITEM(map, part) : NULL;
    return array && is_plain_array(array) ? (PyArrayObject *)array : NULL;
}

static bool hold_map(Plan *plan, Shard *shard, PyObject *map) {
    shard->mapped_bytes = 0;
    if (!hold(plan, &shard->map, map)) return false;
    PyArrayObject *bytes = part_of(map, 0), *touched = part_of(map, 1);
    if (!bytes || !touched) return true;
    shard->bytes = PyArray_DATA(bytes);
    shard->touched = PyArray_DATA(touched);
    shard->mapped_bytes = LEAST(PyArray_NBYTES(bytes), PyArray_NBYTES(touched) << GRANULE_BITS);
    return true;
}

static bool take_from_map(const Shard *shard, Piece *piece) {
    int64_t end = piece->offset + piece->length, last = (end - 1) >> GRANULE_BITS;
    if (end > shard->mapped_bytes) return false;
    piece->origin = FROM_MEMORY;
    piece->memory = shard->bytes + piece->offset;
    for (int64_t granule = piece->offset >> GRANULE_BITS; granule <= last; granule++) {
        piece->may_be_cold |= !shard->touched[granule];
        shard->touched[granule] = 1;
    }
    return true;
}

static bool place_in_shard(Plan *plan, Shard *shard, Piece *piece) {
    Column *column = plan->column;
    if (plan->mapped && column->maps != Py_None) {
        if (!shard->map && !hold_map(plan, shard, from_table(column->maps, shard->number)))
            return false;
        if (take_from_map(shard, piece)) return true;
        /* The shard has grown. Asking at each read would cost more than following it unmapped. */
        if (shard->map != Py_None && column->unmapped_reads++ % 16 == 0) {
            PyObject *wider = PyObject_CallMethod(column->maps, "__missing__", "L",
                                                  (long long)shard->number);
            if (!hold_map(plan, shard, wider)) return false;
            if (take_from_map(shard, piece)) return true;
        }
    }
    if (!shard->reader) {
        if (!hold(plan, &shard->reader, from_table(column->readers, shard->number))) return false;
        if (shard->reader != Py_None && (shard->fd = fd_of(shard->reader)) < 0) return false;
        plan->open_files++;
    }
    piece->origin = shard->reader == Py_None ? LOST : FROM_FILE;
    piece->fd = shard->fd;
    return true;
}

/* Say where the entry's bytes come from. `log` is the log's data, which the caller holds. */
static bool place(Plan *plan, PyArrayObject *log, Shard *shard, const Entry *entry, Piece *piece) {
    piece->checksum = entry->checksum;
    piece->offset = entry->offset;
    if (entry->state != WRITTEN || !piece->length) {
        piece->origin = ZEROS;
    } else if (entry->offset < 0) {
        int64_t readable = LEAST(plan->column->log->readable, PyArray_DIM(log, 0));
        bool is_inside = entry->offset >= piece->length - readable;
        piece->origin = is_inside ? FROM_MEMORY : LOST;
        piece->memory = is_inside ? PyArray_BYTES(log) - entry->offset : NULL;
    } else if (entry->offset > 1LL << 62 || entry->index < 0) {
        piece->origin = LOST;
    } else if (plan->column->readers == Py_None) {
        piece->origin = IN_PLACE;
    } else {
        int64_t number = entry->index >> plan->column->shard_bits;
        if (shard->number != number) *shard = (Shard){.number = number, .fd = -1};
        return place_in_shard(plan, shard, piece);
    }
    return true;
}

static bool fetch(Column *column, Piece *pieces, int64_t count, bool checked) {
    bool is_quick = count == 1 && pieces->origin == FROM_MEMORY && pieces->length <= QUICK_BYTES;
    PyThreadState *thread = is_quick ? NULL : PyEval_SaveThread();
    int error = fetch_all(pieces, count, checked, column->threads, &column->always_waits);
    if (thread) PyEval_RestoreThread(thread);
    if (!error) return true;
    errno = error;
    PyErr_SetFromErrno(PyExc_OSError);
    return false;
}

/* Where values go: each into an array of its own, or all into one. */
typedef struct {
    PyObject *arrays; /* A tuple, or NULL. */
    char *next;
    int64_t room, stride;
} Targets;

static bool is_target(PyObject *object) {
    return is_plain_array(object) && PyArray_ISWRITEABLE((PyArrayObject *)object);
}

static bool aim(const Column *column, Targets *targets, int64_t k, const Entry *entry,
                Piece *piece) {
    bool is_zeros = column->raw && entry->state != WRITTEN;
    *piece = (Piece){.length = is_zeros ? entry_value_bytes(column, entry) : entry->length};
    if (targets->arrays) {
        PyObject *array = PyTuple_GET_ITEM(targets->arrays, k);
        if (!is_target(array) || PyArray_NBYTES((PyArrayObject *)array) != piece->length)
            return misuse(), false;
        piece->target = PyArray_DATA((PyArrayObject *)array);
        return true;
    }
    int64_t step = targets->stride ? targets->stride : piece->length;
    if (piece->length < 0 || piece->length > step || step > targets->room) return misuse(), false;
    piece->target = targets->next;
    targets->next += step;
    targets->room -= step;
    return true;
}

/* Copy the next wave of entries, from `*done` on, and list the positions that fail. */
static bool copy_wave(Plan plan, PyArrayObject *entries, int64_t *done, Targets *targets,
                      bool checked, Piece *pieces, PyObject *failed) {
    Column *column = plan.column;
    Shard shards[REMEMBERED_SHARDS];
    for (int k = 0; k < REMEMBERED_SHARDS; k++) shards[k].number = -1;
    PyArrayObject *log = (PyArrayObject *)Py_NewRef(column->log->data);
    int64_t count = 0, most = LEAST(WAVE_PIECES, PyArray_SIZE(entries) - *done);
    bool ok = (plan.held = PyList_New(0)) != NULL;
    for (; ok && count < most && (!count || plan.open_files < column->open_files); count++) {
        const Entry *entry = PyArray_GETPTR1(entries, *done + count);
        Shard *shard = shards + (uint64_t)(entry->index >> column->shard_bits) % REMEMBERED_SHARDS;
        ok = aim(column, targets, *done + count, entry, pieces + count) &&
             place(&plan, log, shard, entry, pieces + count);
    }
    ok = ok && fetch(column, pieces, count, checked);
    for (int64_t k = 0; ok && k < count; k++) {
        if (!pieces[k].failed) continue;
        PyObject *position = PyLong_FromLongLong(*done + k);
        ok = position && !PyList_Append(failed, position);
        Py_XDECREF(position);
    }
    Py_XDECREF(plan.held);
    Py_DECREF(log);
    *done += count;
    return ok;
}

/* Return a list of the positions that fail. */
static PyObject *copy_all(Plan plan, PyArrayObject *entries, Targets *targets, bool checked) {
    int64_t total = PyArray_SIZE(entries);
    Piece *pieces = malloc((size_t)(1 + LEAST(total, WAVE_PIECES)) * sizeof(Piece));
    PyObject *failed = pieces ? PyList_New(0) : PyErr_NoMemory();
    for (int64_t done = 0; failed && done < total;)
        if (!copy_wave(plan, entries, &done, targets, checked, pieces, failed)) Py_CLEAR(failed);
    free(pieces);
    return failed;
}

static Targets end_to_end(PyObject *array) {
    return (Targets){.next = PyArray_DATA((PyArrayObject *)array),
                     .room = PyArray_NBYTES((PyArrayObject *)array)};
}

PyObject *column_copy(Column *column, PyObject *const *args, Py_ssize_t count) {
    if (count != 5 || !is_entry_vector(column, args[0])) return misuse();
    PyArrayObject *entries = (PyArrayObject *)args[0];
    Targets targets = {0};
    if (is_target(args[1])) targets = end_to_end(args[1]);
    else if (!PyList_Check(args[1]) || PyList_GET_SIZE(args[1]) != PyArray_SIZE(entries) ||
             !(targets.arrays = PyList_AsTuple(args[1])))
        return misuse();
    Plan plan = {.column = column, .mapped = args[3] == Py_True};
    PyObject *failed = as_int64(args[2], &targets.stride)
                           ? copy_all(plan, entries, &targets, args[4] == Py_True)
                           : NULL;
    Py_XDECREF(targets.arrays);
    return failed;
}

static PyObject *new_array(PyArray_Descr *dtype, int ndim, const npy_intp *dims) {
    Py_INCREF(dtype);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, dims, NULL, NULL, 0, NULL);
}

/* A lookup and a copy in one call, for a batch so small that Python would be much of its cost. */
static PyObject *read_stacked(Column *column, const Point *point, PyObject *indices, bool mapped) {
    npy_intp dims[1 + MAX_WIDTH] = {PyArray_SIZE((PyArrayObject *)indices)};
    if (!column->raw || column->ndim < 0 || !dims[0] || dims[0] > WAVE_PIECES ||
        dims[0] * column->element_bytes > SMALL_BATCH_BYTES)
        Py_RETURN_NONE;
    memcpy(dims + 1, column->dims, (size_t)column->ndim * sizeof(npy_intp));
    PyArrayObject *entries = (PyArrayObject *)new_array(column->entry_dtype, 1, dims);
    PyObject *result = NULL, *failed = NULL;
    unsigned states;
    if (entries && look_up(column, point, PyArray_DATA((PyArrayObject *)indices), dims[0], indices,
                           PyArray_DATA(entries), &states, NULL)) {
        if (states != 1u << WRITTEN || log_is_leaving(column->log)) {
            result = Py_NewRef(Py_None);
        } else if ((result = new_array(column->dtype, 1 + column->ndim, dims))) {
            Targets targets = end_to_end(result);
            failed = copy_all((Plan){.column = column, .mapped = mapped}, entries, &targets, true);
            if (!failed || PyList_GET_SIZE(failed))
                Py_SETREF(result, failed ? Py_NewRef(Py_None) : NULL);
        }
    }
    Py_XDECREF(entries);
    Py_XDECREF(failed);
    return result;
}

/* Fill `target` with one entry's bytes: 1, or 0 if they fail, or -1. */
static int copy_one(Column *column, const Entry *entry, char *target, bool mapped) {
    Plan plan = {.column = column, .mapped = mapped};
    Shard shard = {.number = -1};
    Piece piece = {.target = target, .length = entry->length};
    PyArrayObject *log = (PyArrayObject *)Py_NewRef(column->log->data);
    bool ok = place(&plan, log, &shard, entry, &piece) && fetch(column, &piece, 1, true);
    Py_XDECREF(shard.map);
    Py_XDECREF(shard.reader);
    Py_DECREF(log);
    return ok ? !piece.failed : -1;
}

/* A slot's place is known before its entry is, so the two can come from memory at once. */
static void prefetch_slot(const Column *column, int64_t index) {
    PyObject *map =
        column->slotted && index >= 0 ? known_in(column->maps, index >> column->shard_bits) : NULL;
    PyArrayObject *bytes = map ? part_of(map, 0) : NULL;
    int64_t offset = column->data_start + (index & (column->per_shard - 1)) * column->element_bytes;
    if (bytes && offset + column->element_bytes <= PyArray_NBYTES(bytes))
        prefetch_start(PyArray_BYTES(bytes) + offset, column->element_bytes);
}

/* The str or bytes in an uncompressed vlen chunk of one item, or None if it is no such thing. */
static PyObject *plain_text(const Column *column, PyObject *stored) {
    const char *data = PyBytes_AS_STRING(stored);
    Py_ssize_t length = PyBytes_GET_SIZE(stored) - 8;
    uint32_t prefix[2] = {1, (uint32_t)length};
    if (length < 0 || memcmp(data, prefix, sizeof prefix)) Py_RETURN_NONE;
    if (column->dtype->type_num == NPY_OBJECT) return PyBytes_FromStringAndSize(data + 8, length);
    PyObject *text = PyUnicode_DecodeUTF8(data + 8, length, NULL);
    if (text || !PyErr_ExceptionMatches(PyExc_UnicodeError)) return text;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* Turn the stored bytes of a column that is not raw into an array or, if `as_text`, one string. */
static PyObject *decoded(const Column *column, PyObject *stored, int ndim, const npy_intp *dims,
                         bool as_text) {
    if (as_text && !column->compressed) return plain_text(column, stored);
    PyObject *value =
        PyObject_CallFunction(column->decode, "ON", stored, PyArray_IntTupleFromIntp(ndim, dims));
    if (as_text && value && value != Py_None)
        Py_SETREF(value, PyObject_CallMethod(value, "item", NULL));
    return value;
}

static PyObject *read_one(Column *column, const Point *point, int64_t index, bool mapped,
                          bool as_text) {
    AnyEntry any;
    const Entry *entry = &any.entry;
    unsigned states;
    if (!look_up(column, point, &index, 1, NULL, any.room, &states, NULL)) return NULL;
    if (entry->state != WRITTEN) Py_RETURN_NONE;

    npy_intp dims[MAX_WIDTH];
    int ndim = column->ndim < 0 ? (int)entry->ndim : column->ndim;
    for (int axis = 0; axis < ndim; axis++)
        dims[axis] = column->ndim < 0 ? entry->dims[axis] : column->dims[axis];
    PyObject *value = column->raw ? new_array(column->dtype, ndim, dims)
                                  : PyBytes_FromStringAndSize(NULL, entry->length);
    if (!value) return NULL;
    char *target = column->raw ? PyArray_DATA((PyArrayObject *)value) : PyBytes_AS_STRING(value);
    int is_intact = copy_one(column, entry, target, mapped);
    if (is_intact <= 0) Py_SETREF(value, is_intact ? NULL : Py_NewRef(Py_None));
    else if (!column->raw) Py_SETREF(value, decoded(column, value, ndim, dims, as_text));
    return value;
}

/* Python meets an OSError again on the general way, and names the array. */
static PyObject *none_if_os_error(PyObject *result) {
    if (result || !PyErr_ExceptionMatches(PyExc_OSError)) return result;
    PyErr_Clear();
    Py_RETURN_NONE;
}

PyObject *column_read(Column *column, PyObject *const *args, Py_ssize_t count) {
    if (count < 1 || count > 3) return misuse();
    bool is_one = PyLong_CheckExact(args[0]);
    bool is_batch = !is_one && PyArray_CheckExact(args[0]) && is_int64_vector(args[0]);
    if (!(is_one || is_batch) || column->readers == Py_None) Py_RETURN_NONE;
    Point *point = NULL;
    if (count > 1 && Py_IS_TYPE(args[1], &PointType)) point = (Point *)args[1];
    else if (!log_follow(column->log, &point)) return NULL;
    if (!point) Py_RETURN_NONE;

    Py_INCREF(point); /* Opening a file lets other threads run, and move the log on. */
    int64_t index;
    PyObject *result = NULL;
    bool mapped = count < 3 || args[2] == Py_True;
    if (is_batch) {
        result = read_stacked(column, point, args[0], mapped);
    } else if (as_int64(args[0], &index)) {
        overlay_prefetch_slot(&column->log->overlay, column->number, index);
        if (mapped) prefetch_slot(column, index);
        result = read_one(column, point, index, mapped, false);
    }
    Py_DECREF(point);
    return none_if_os_error(result);
}

PyObject *read_record(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    int64_t index;
    if (count != 3 || !PyDict_CheckExact(args[0]) || !Py_IS_TYPE(args[2], &PointType) ||
        !as_int64(args[1], &index))
        return misuse();
    PyObject *name, *object;
    for (Py_ssize_t at = 0; PyDict_Next(args[0], &at, &name, &object);) {
        if (!Py_IS_TYPE(object, &ColumnType)) return misuse();
        if (index < 0 || ((Column *)object)->readers == Py_None) Py_RETURN_NONE;
        prefetch_entry((Column *)object, index);
        prefetch_slot((Column *)object, index);
    }
    PyObject *record = PyDict_New();
    for (Py_ssize_t at = 0; record && PyDict_Next(args[0], &at, &name, &object);) {
        Column *column = (Column *)object;
        bool is_text = !column->ndim && PyDataType_REFCHK(column->dtype);
        PyObject *value = read_one(column, (Point *)args[2], index, true, is_text);
        if (value == Py_None || (value && log_is_leaving(column->log))) {
            Py_DECREF(value), Py_DECREF(record);
            Py_RETURN_NONE;
        }
        if (!value || PyDict_SetItem(record, name, value)) Py_CLEAR(record);
        Py_XDECREF(value);
    }
    return none_if_os_error(record);
}
