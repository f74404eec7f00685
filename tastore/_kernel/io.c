/* The two ways in which the kernel changes a file, and its way to the files that Python opens. */
#include "kernel.h"

#include <fcntl.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/* If set, its write_at and store_word are called in place of the system: see route_io. */
static PyObject *routed;

PyObject *route_io(PyObject *module, PyObject *calls) {
    PyObject *earlier = routed ? routed : Py_NewRef(Py_None);
    routed = calls == Py_None ? NULL : Py_NewRef(calls);
    return earlier;
}

static bool succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

int fd_of(PyObject *descriptor) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("fd"))) return -1;
    PyObject *number = PyObject_GetAttr(descriptor, name);
    long fd = number ? PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    if (fd < 0) misuse();
    return (int)fd;
}

/* table.get(key), borrowed, or NULL. It runs no Python code, and sets no exception. */
PyObject *known_in(PyObject *table, int64_t key) {
    PyObject *number = PyDict_Check(table) ? PyLong_FromLongLong(key) : NULL;
    PyObject *found = number ? PyDict_GetItem(table, number) : NULL;
    if (number) Py_DECREF(number);
    else PyErr_Clear();
    return found;
}

/* table[key], where the table is a dict that opens what it lacks. */
PyObject *from_table(PyObject *table, int64_t key) {
    PyObject *number = PyLong_FromLongLong(key);
    if (!number) return NULL;
    PyObject *found = Py_XNewRef(PyDict_GetItemWithError(table, number));
    if (!found && !PyErr_Occurred()) found = PyObject_GetItem(table, number);
    Py_DECREF(number);
    return found;
}

/* Only a hint before long writes: ext4 allocates quicker in one step than block by block. */
void allocate(PyObject *descriptor, int64_t offset, int64_t length) {
#ifdef __linux__
    int fd = routed ? -1 : fd_of(descriptor);
    PyErr_Clear();
    if (fd < 0) return;
    Py_BEGIN_ALLOW_THREADS
    fallocate(fd, FALLOC_FL_KEEP_SIZE, offset, length);
    Py_END_ALLOW_THREADS
#endif
}

bool write_at(PyObject *descriptor, const char *data, int64_t length, int64_t offset) {
    if (routed)
        return succeeded(PyObject_CallMethod(routed, "write_at", "Oy#LL", descriptor, data,
                                             (Py_ssize_t)length, (long long)offset,
                                             (long long)length));
    int fd = fd_of(descriptor), error = 0;
    if (fd < 0) return false;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t done = 0; done < length && !error;) {
        ssize_t more = pwrite(fd, data + done, (size_t)(length - done), offset + done);
        if (more >= 0) done += more;
        else if (errno != EINTR) error = errno;
    }
    Py_END_ALLOW_THREADS
    if (!error) return true;
    errno = error;
    PyErr_SetFromErrno(PyExc_OSError);
    return false;
}

/* Where a filesystem copies on write, a store to a map needs room, and is a SIGBUS without it. So
 * the room is asked for first; but not to clear the intent, which closely follows another store
 * and must not fail. */
bool store_word(Log *log, int position, uint64_t word) {
    if (routed)
        return succeeded(PyObject_CallMethod(routed, "store_word", "OiK", log->data, position,
                                             (unsigned long long)word));
    uint64_t *words = PyArray_DATA(log->data);
#ifdef __linux__
    if (word && !log->overwrites_in_place && madvise(words, FIRST_RECORD, MADV_POPULATE_WRITE) &&
        errno == EFAULT) {
        errno = ENOSPC;
        PyErr_SetFromErrno(PyExc_OSError);
        return false;
    }
#endif
    __atomic_store_n(words + position, word, __ATOMIC_RELEASE);
    return true;
}
