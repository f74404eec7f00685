/* Whole ops, lock and all, without the Python calls that would be most of their cost: a write of
 * one element or record, and a small batch that overwrites records of a ring.
 *
 * It refuses nothing. It declines whatever is not plain, and Python then runs the same commit.
 * No Python code runs while it holds the lock, so no signal handler can.
 */
#include "kernel.h"

#include <sys/file.h>

/* Another writer's op takes microseconds, and sleeping until it ends would take longer. */
enum { LOCK_TRIES = 64, SPINS_BETWEEN_TRIES = 2000 };
enum { MOST_IN_A_BATCH = 2048 };

typedef struct {
    PyObject_HEAD
    Log *log; /* Borrowed from the columns. */
    PyObject *columns, *names, *shapes, *lock, *log_files;
    long long capacity, notes_at, index_limit, end_limit, backlog_limit, entry_backlog;
} Writer;

typedef struct {
    PyObject *place;  /* None for the end, else an int or, for a batch, a vector of them. */
    PyObject *values; /* A tuple with an array for each column. */
    bool replacing;
    int64_t *indices, count; /* Of a batch: a copy, which no other thread can change. Else NULL. */
} Request;

static PyObject *mutex_name, *descriptors_name, *acquire_name, *release_name;

static Column *column_at(const Writer *writer, Py_ssize_t k) {
    return (Column *)PyTuple_GET_ITEM(writer->columns, k);
}

static bool take_file_lock(int fd) {
    if (!flock(fd, LOCK_EX | LOCK_NB)) return true;
    bool is_taken = false;
    Py_BEGIN_ALLOW_THREADS
    for (int tries = 0; !is_taken && tries < LOCK_TRIES; tries++) {
        for (volatile int spins = 0; spins < SPINS_BETWEEN_TRIES; spins++) continue;
        is_taken = !flock(fd, LOCK_EX | LOCK_NB);
    }
    Py_END_ALLOW_THREADS
    return is_taken;
}

static bool is_log_ready(const Writer *writer, const Point *point, const Request *request) {
    bool overwrites = request->replacing || writer->capacity;
    int64_t value_bytes = 0, growth = 0; /* The most that the log may grow by. */
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(request->values); k++) {
        int64_t bytes = PyArray_NBYTES((PyArrayObject *)PyTuple_GET_ITEM(request->values, k));
        value_bytes += bytes;
        growth += request->count * column_at(writer, k)->entry_bytes;
        growth += column_at(writer, k)->slotted && (overwrites || bytes < PAGE) ? bytes : 0;
    }
    const uint64_t *words = PyArray_DATA(writer->log->data);
    const Progress *at = &point->at;
    return words[HEAD] == encode_head(at->end, 0) && !words[INTENT] &&
           at->notes_at == writer->notes_at && at->end + growth < writer->end_limit &&
           at->end + at->freed + at->entries * writer->entry_backlog + value_bytes <
               writer->backlog_limit;
}

/* Tell whether the element may be written, and the files that takes are open: 1, 0 or -1. */
static int is_column_ready(Column *column, const Point *point, int64_t index, bool replacing) {
    int64_t shard = index >> column->shard_bits;
    AnyEntry present = {.entry.state = UNWRITTEN};
    unsigned states;
    if (index < point->at.size) {
        if (replacing && goes_to_log(column, 1, index)) return 1;
        bool is_known = known_in(column->indexes, shard) ||
                        overlay_find(&column->log->overlay, column->number, index, 0, INT64_MAX);
        if (!is_known) return 0;
        if (!look_up(column, point, &index, 1, NULL, present.room, &states, NULL)) return -1;
    }
    if (present.entry.state != UNWRITTEN && !replacing) return 0;
    return (column->slotted && present.entry.state == WRITTEN) || known_in(column->writers, shard);
}

static PyObject *write_one(Writer *writer, const Point *point, PyObject *log_file,
                           const Request *request) {
    PyObject *place = request->place;
    int64_t size = point->at.size, index = size;
    uint64_t appended = point->at.appended;
    bool turns_ring = writer->capacity && place == Py_None;
    if (turns_ring) index = (int64_t)(appended % (uint64_t)writer->capacity);
    else if (place != Py_None && !as_int64(place, &index)) return NULL;
    if (!turns_ring && (index < 0 || index >= MOST(size, writer->index_limit))) Py_RETURN_NONE;
    bool replacing = request->replacing || turns_ring;
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(writer->columns); k++) {
        int is_ready = is_column_ready(column_at(writer, k), point, index, replacing);
        if (is_ready <= 0) return is_ready ? NULL : Py_NewRef(Py_None);
    }
    if (!commit_all(writer->columns, log_file, &index, 1, request->values, false,
                    appended + turns_ring))
        return NULL;
    return PyLong_FromUnsignedLongLong(turns_ring ? appended : (uint64_t)index);
}

static PyObject *overwrite_many(Writer *writer, const Point *point, PyObject *log_file,
                                const Request *request) {
    int64_t *indices = request->indices, count = request->count;
    uint64_t appended = point->at.appended, capacity = (uint64_t)writer->capacity;
    bool turns_ring = request->place == Py_None;
    if (!appended || (turns_ring && count > writer->capacity)) Py_RETURN_NONE;
    for (int64_t k = 0; k < count; k++) {
        if (turns_ring) indices[k] = (int64_t)((appended + (uint64_t)k) % capacity);
        if (indices[k] < 0 || indices[k] >= point->at.size) Py_RETURN_NONE;
    }
    if (!commit_all(writer->columns, log_file, indices, count, request->values, true,
                    appended + (uint64_t)(turns_ring * count)))
        return NULL;
    return PyLong_FromUnsignedLongLong(appended);
}

static PyObject *write_locked(Writer *writer, const Request *request) {
    Point *point;
    if (!log_follow(writer->log, &point)) return NULL;
    PyObject *log_file = PyDict_GetItem(writer->log_files, Py_None);
    if (!point || !log_file || !is_log_ready(writer, point, request)) Py_RETURN_NONE;
    return (request->indices ? overwrite_many : write_one)(writer, point, log_file, request);
}

static PyObject *write_among_threads(Writer *writer, const Request *request) {
    PyObject *descriptors = PyObject_GetAttr(writer->lock, descriptors_name);
    if (!descriptors) return NULL;
    PyObject *lock = Py_XNewRef(PyDict_GetItem(descriptors, Py_None)), *result = NULL;
    Py_DECREF(descriptors);
    int fd = lock ? fd_of(lock) : -1;
    PyErr_Clear(); /* A fork has closed it. */
    if (fd >= 0 && take_file_lock(fd)) {
        result = write_locked(writer, request);
        flock(fd, LOCK_UN);
        /* It took no effect. Python cleans up, and then meets the failure again or makes room. */
        if (!result && PyErr_ExceptionMatches(PyExc_OSError)) {
            PyErr_Clear();
            result = Py_NewRef(Py_None);
        }
    } else {
        result = Py_NewRef(Py_None);
    }
    Py_XDECREF(lock);
    return result;
}

static PyObject *write_if_free(Writer *writer, const Request *request) {
    PyObject *mutex = PyObject_GetAttr(writer->lock, mutex_name);
    PyObject *is_free = mutex ? PyObject_CallMethodOneArg(mutex, acquire_name, Py_False) : NULL;
    PyObject *result = is_free ? Py_NewRef(Py_None) : NULL;
    if (is_free == Py_True) {
        PyObject *type, *error, *traceback;
        Py_SETREF(result, write_among_threads(writer, request));
        PyErr_Fetch(&type, &error, &traceback);
        Py_XDECREF(PyObject_CallMethodNoArgs(mutex, release_name));
        PyErr_Restore(type, error, traceback);
    }
    Py_XDECREF(is_free);
    Py_XDECREF(mutex);
    return result;
}

/* Tell whether this is a value like those that Python has let through, or in a batch several of
 * them: 1, 0 or -1. */
static int is_like_earlier(const Column *column, PyObject *shapes, PyObject *value, bool is_batch) {
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_CheckExact(value) || PyArray_DESCR(array) != column->dtype ||
        !is_plain_array(value))
        return 0;
    if (column->ndim >= 0)
        return PyArray_NDIM(array) == column->ndim + is_batch &&
               PyArray_CompareLists(PyArray_DIMS(array) + is_batch, column->dims, column->ndim);
    if (is_batch) return 0;
    PyObject *shape = PyArray_IntTupleFromIntp(PyArray_NDIM(array), PyArray_DIMS(array));
    int is_known = shape ? PySet_Contains(shapes, shape) : -1;
    Py_XDECREF(shape);
    return is_known;
}

/* Return a tuple with an array for each column, or None unless all are like earlier ones. */
static PyObject *values_of(const Writer *writer, PyObject *given, bool is_batch) {
    Py_ssize_t count = PyTuple_GET_SIZE(writer->columns);
    bool is_record = writer->names != Py_None;
    if (is_record && !(PyDict_CheckExact(given) && PyDict_GET_SIZE(given) == count)) Py_RETURN_NONE;
    PyObject *values = PyTuple_New(count);
    for (Py_ssize_t k = 0; values && k < count; k++) {
        const Column *column = column_at(writer, k);
        PyObject *shapes = PyTuple_GET_ITEM(writer->shapes, k), *value = given;
        if (is_record) value = PyDict_GetItem(given, PyTuple_GET_ITEM(writer->names, k));
        bool is_scalar = value && Py_IS_TYPE(value, column->dtype->typeobj);
        value = is_scalar ? PyArray_FromScalar(value, NULL) : Py_NewRef(value ? value : Py_None);
        PyTuple_SET_ITEM(values, k, value);
        int is_like = value ? is_like_earlier(column, shapes, value, is_batch) : -1;
        if (is_like <= 0) {
            Py_DECREF(values);
            return is_like ? NULL : Py_NewRef(Py_None);
        }
    }
    return values;
}

static PyObject *writer_write(Writer *writer, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return misuse();
    if (args[0] != Py_None && !PyLong_CheckExact(args[0])) Py_RETURN_NONE;
    Request request = {args[0], values_of(writer, args[1], false), args[2] == Py_True, NULL, 1};
    if (request.values && request.values != Py_None)
        Py_SETREF(request.values, write_if_free(writer, &request));
    return request.values;
}

/* Tell whether the batch is small and regular, and if so note its count and indices. */
static bool take_batch(const Writer *writer, Request *request) {
    PyObject *const *arrays = PySequence_Fast_ITEMS(request->values);
    int64_t count = request->count = PyArray_DIM((PyArrayObject *)arrays[0], 0);
    bool ok = 0 < count && count <= MOST_IN_A_BATCH;
    if (request->place != Py_None)
        ok = ok && PyArray_CheckExact(request->place) && is_int64_vector(request->place) &&
             PyArray_DIM((PyArrayObject *)request->place, 0) == count;
    for (Py_ssize_t k = 0; ok && k < PyTuple_GET_SIZE(request->values); k++)
        ok = PyArray_DIM((PyArrayObject *)arrays[k], 0) == count &&
             column_at(writer, k)->element_bytes && has_small_values(column_at(writer, k), count);
    if (ok && request->place != Py_None)
        memcpy(request->indices, PyArray_DATA((PyArrayObject *)request->place),
               (size_t)count * sizeof(int64_t));
    return ok;
}

static PyObject *writer_overwrite(Writer *writer, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return misuse();
    if (!writer->capacity) Py_RETURN_NONE;
    int64_t indices[MOST_IN_A_BATCH];
    Request request = {args[0], values_of(writer, args[1], true), true, indices, 0};
    if (request.values && request.values != Py_None)
        Py_SETREF(request.values, take_batch(writer, &request) ? write_if_free(writer, &request)
                                                               : Py_NewRef(Py_None));
    return request.values;
}

static bool has_usable_columns(Writer *writer) {
    Py_ssize_t count = PyTuple_GET_SIZE(writer->columns);
    bool ok = PyTuple_Check(writer->names) ? PyTuple_GET_SIZE(writer->names) == count
                                           : writer->names == Py_None && count == 1;
    ok = ok && count && PyTuple_GET_SIZE(writer->shapes) == count;
    for (Py_ssize_t k = 0; ok && k < count; k++) {
        const Column *column = column_at(writer, k);
        ok = Py_IS_TYPE(column, &ColumnType) && column->raw && PyDict_Check(column->writers) &&
             (writer->log = column->log) == column_at(writer, 0)->log &&
             PySet_Check(PyTuple_GET_ITEM(writer->shapes, k));
    }
    return ok;
}

#define FOR_EACH_GIVEN(apply)                                                        \
    apply(writer->columns), apply(writer->names), apply(writer->shapes), apply(writer->lock), \
        apply(writer->log_files)

static PyObject *writer_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"columns",  "names",       "shapes",    "lock",          "log_files",
                            "capacity", "notes_at",    "index_limit", "end_limit", "backlog_limit",
                            "entry_backlog", NULL};
    if (!release_name && !((mutex_name = PyUnicode_InternFromString("mutex")) &&
                           (descriptors_name = PyUnicode_InternFromString("descriptors")) &&
                           (acquire_name = PyUnicode_InternFromString("acquire")) &&
                           (release_name = PyUnicode_InternFromString("release"))))
        return NULL;
    Writer given;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!OO!OO!LLLLLL", names, &PyTuple_Type,
                                     &given.columns, &given.names, &PyTuple_Type, &given.shapes,
                                     &given.lock, &PyDict_Type, &given.log_files, &given.capacity,
                                     &given.notes_at, &given.index_limit, &given.end_limit,
                                     &given.backlog_limit, &given.entry_backlog))
        return NULL;
    if (given.capacity < 0 || !has_usable_columns(&given)) return misuse();
    Writer *writer = PyObject_New(Writer, type);
    if (!writer) return NULL;
    given.ob_base = writer->ob_base;
    *writer = given;
    FOR_EACH_GIVEN(Py_INCREF);
    return (PyObject *)writer;
}

static void writer_dealloc(Writer *writer) {
    FOR_EACH_GIVEN(Py_DECREF);
    PyObject_Free(writer);
}

static PyMethodDef methods[] = {
    {"write", (PyCFunction)(void (*)(void))writer_write, METH_FASTCALL, NULL},
    {"overwrite", (PyCFunction)(void (*)(void))writer_overwrite, METH_FASTCALL, NULL},
    {0}};

PyTypeObject WriterType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tastore._kernel.compiled.Writer",
    .tp_basicsize = sizeof(Writer), .tp_new = writer_new, .tp_dealloc = (destructor)writer_dealloc,
    .tp_methods = methods};
