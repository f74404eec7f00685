/* A whole op on one element, lock and all, without the Python calls that would double its cost.
 *
 * It refuses nothing. It declines whatever is not plain, and Python then runs the same commit.
 * No Python code runs while it holds the lock, so no signal handler can.
 */
#include "kernel.h"

#include <sys/file.h>

/* Another writer's op takes microseconds, and sleeping until it ends would take longer. */
enum { LOCK_TRIES = 64, SPINS_BETWEEN_TRIES = 2000 };

typedef struct {
    PyObject_HEAD
    Column *column;
    PyObject *lock, *log_files, *shapes;
    long long notes_at, index_limit, end_limit, backlog_limit, entry_backlog;
} Writer;

static PyObject *mutex_name, *descriptors_name, *acquire_name, *release_name;

static bool has_key(PyObject *table, int64_t key) {
    PyObject *number = PyLong_FromLongLong(key);
    bool found = number && PyDict_Contains(table, number) > 0;
    Py_XDECREF(number);
    return found;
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

static bool is_log_ready(const Writer *writer, const Point *point, int64_t value_bytes) {
    const uint64_t *words = PyArray_DATA(writer->column->log->data);
    const Progress *at = &point->at;
    return words[HEAD] == encode_head(at->end, 0) && !words[INTENT] &&
           at->notes_at == writer->notes_at && at->end < writer->end_limit &&
           at->end + at->freed + at->entries * writer->entry_backlog + value_bytes <
               writer->backlog_limit;
}

static PyObject *write_locked(Writer *writer, PyObject *place, PyObject *value, bool replacing) {
    Column *column = writer->column;
    Point *point;
    if (!log_follow(column->log, &point)) return NULL;
    PyObject *log_file = PyDict_GetItem(writer->log_files, Py_None);
    if (!point || !log_file || !is_log_ready(writer, point, PyArray_NBYTES((PyArrayObject *)value)))
        Py_RETURN_NONE;
    int64_t size = point->at.size, index = size;
    if (place != Py_None && !as_int64(place, &index)) return NULL;
    if (index < 0 || index >= MOST(size, writer->index_limit)) Py_RETURN_NONE;

    AnyEntry present = {.entry.state = UNWRITTEN};
    unsigned states;
    if (index < size) {
        bool is_known = has_key(column->indexes, index >> column->shard_bits) ||
                        overlay_find(&column->log->overlay, column->number, index, 0, INT64_MAX);
        if (!is_known) Py_RETURN_NONE;
        if (!look_up(column, point, &index, 1, NULL, present.room, &states)) return NULL;
    }
    bool needs_shard = !(column->slotted && present.entry.state == WRITTEN);
    if ((present.entry.state != UNWRITTEN && !replacing) ||
        (needs_shard && !has_key(column->writers, index >> column->shard_bits)))
        Py_RETURN_NONE;
    return commit_one(column, log_file, index, value) ? PyLong_FromLongLong(index) : NULL;
}

static PyObject *write_among_threads(Writer *writer, PyObject *const *args) {
    PyObject *descriptors = PyObject_GetAttr(writer->lock, descriptors_name);
    if (!descriptors) return NULL;
    PyObject *lock = Py_XNewRef(PyDict_GetItem(descriptors, Py_None)), *result = NULL;
    Py_DECREF(descriptors);
    int fd = lock ? fd_of(lock) : -1;
    PyErr_Clear(); /* A fork has closed it. */
    if (fd >= 0 && take_file_lock(fd)) {
        result = write_locked(writer, args[0], args[1], args[2] == Py_True);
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

/* Tell whether this is a value like those that Python has let through: 1, 0 or -1. */
static int is_like_earlier(const Writer *writer, PyObject *value) {
    PyArrayObject *array = (PyArrayObject *)value;
    const Column *column = writer->column;
    if (!PyArray_CheckExact(value) || PyArray_DESCR(array) != column->dtype || !is_plain_array(value))
        return 0;
    if (column->ndim >= 0)
        return PyArray_NDIM(array) == column->ndim &&
               PyArray_CompareLists(PyArray_DIMS(array), column->dims, column->ndim);
    PyObject *shape = PyArray_IntTupleFromIntp(PyArray_NDIM(array), PyArray_DIMS(array));
    int is_known = shape ? PySet_Contains(writer->shapes, shape) : -1;
    Py_XDECREF(shape);
    return is_known;
}

static PyObject *writer_write(Writer *writer, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return misuse();
    int is_plain = args[0] == Py_None || PyLong_CheckExact(args[0]);
    if (!is_plain || (is_plain = is_like_earlier(writer, args[1])) <= 0)
        return is_plain ? NULL : Py_NewRef(Py_None);
    PyObject *mutex = PyObject_GetAttr(writer->lock, mutex_name);
    PyObject *is_free = mutex ? PyObject_CallMethodOneArg(mutex, acquire_name, Py_False) : NULL;
    PyObject *result = is_free ? Py_NewRef(Py_None) : NULL;
    if (is_free == Py_True) {
        PyObject *type, *error, *traceback;
        Py_SETREF(result, write_among_threads(writer, args));
        PyErr_Fetch(&type, &error, &traceback);
        Py_XDECREF(PyObject_CallMethodNoArgs(mutex, release_name));
        PyErr_Restore(type, error, traceback);
    }
    Py_XDECREF(is_free);
    Py_XDECREF(mutex);
    return result;
}

static PyObject *writer_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"column",      "lock",      "log_files",     "shapes",        "notes_at",
                            "index_limit", "end_limit", "backlog_limit", "entry_backlog", NULL};
    if (!release_name && !((mutex_name = PyUnicode_InternFromString("mutex")) &&
                           (descriptors_name = PyUnicode_InternFromString("descriptors")) &&
                           (acquire_name = PyUnicode_InternFromString("acquire")) &&
                           (release_name = PyUnicode_InternFromString("release"))))
        return NULL;
    Writer given;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!OO!O!LLLLL", names, &ColumnType,
                                     &given.column, &given.lock, &PyDict_Type, &given.log_files,
                                     &PySet_Type, &given.shapes, &given.notes_at,
                                     &given.index_limit, &given.end_limit, &given.backlog_limit, &given.entry_backlog))
        return NULL;
    if (!given.column->raw || !PyDict_Check(given.column->writers)) return misuse();
    Writer *writer = PyObject_New(Writer, type);
    if (!writer) return NULL;
    given.ob_base = writer->ob_base;
    *writer = given;
    Py_INCREF(writer->column), Py_INCREF(writer->lock), Py_INCREF(writer->log_files);
    Py_INCREF(writer->shapes);
    return (PyObject *)writer;
}

static void writer_dealloc(Writer *writer) {
    Py_DECREF(writer->column), Py_DECREF(writer->lock), Py_DECREF(writer->log_files);
    Py_DECREF(writer->shapes);
    PyObject_Free(writer);
}

static PyMethodDef methods[] = {
    {"write", (PyCFunction)(void (*)(void))writer_write, METH_FASTCALL, NULL}, {0}};

PyTypeObject WriterType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tastore._kernel.compiled.Writer",
    .tp_basicsize = sizeof(Writer), .tp_new = writer_new, .tp_dealloc = (destructor)writer_dealloc,
    .tp_methods = methods};
