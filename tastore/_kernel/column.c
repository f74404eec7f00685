/* The Column type: one field's geometry and open files, as the other files need them. */
#include "kernel.h"

enum { RECENT_SHARDS = 256 };

bool is_entry_vector(const Column *column, PyObject *object) {
    return is_plain_array(object) && PyArray_NDIM((PyArrayObject *)object) == 1 &&
           PyArray_ITEMSIZE((PyArrayObject *)object) == column->entry_bytes;
}

static bool set_shape(Column *column, PyObject *shape) {
    column->ndim = -1;
    if (shape == Py_None) return column->width > 0 && !column->slotted;
    if (column->width || !PyTuple_Check(shape) || PyTuple_GET_SIZE(shape) > MAX_WIDTH) return false;
    column->ndim = (int)PyTuple_GET_SIZE(shape);
    column->element_bytes = PyDataType_ELSIZE(column->dtype);
    for (int axis = 0; axis < column->ndim; axis++) {
        int64_t dim;
        if (!as_int64(PyTuple_GET_ITEM(shape, axis), &dim) || dim < 0 || dim > INT32_MAX)
            return false;
        column->dims[axis] = dim;
        column->element_bytes = LEAST(column->element_bytes * dim, MAX_ELEMENT_BYTES + 1);
    }
    return column->element_bytes <= MAX_ELEMENT_BYTES;
}

static PyObject *column_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {
        "log", "number", "seed", "dtype", "shape", "raw", "compressed", "slotted", "per_shard",
        "data_start", "prefix_bytes", "entry_dtype", "field_starts", "zero_bounds", "indexes",
        "readers", "maps", "writers", "decode", "threads", "open_files", NULL};
    Column given = {0};
    PyObject *shape;
    long long *starts = given.field_starts;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "O!iKO!OpppLLLO!(LLLLLLLL)OO!OOOOii", names, &LogType, &given.log,
            &given.number, &given.seed, &PyArrayDescr_Type, &given.dtype, &shape, &given.raw,
            &given.compressed, &given.slotted, &given.per_shard, &given.data_start,
            &given.prefix_bytes, &PyArrayDescr_Type, &given.entry_dtype, starts, starts + 1,
            starts + 2, starts + 3, starts + 4, starts + 5, starts + 6, starts + 7,
            &given.zero_bounds, &PyDict_Type, &given.indexes, &given.readers, &given.maps,
            &given.writers, &given.decode, &given.threads, &given.open_files))
        return NULL;
    if (given.number < 0 || given.number >= given.log->column_count || given.per_shard < 1 ||
        given.per_shard & (given.per_shard - 1) || !is_int64_vector((PyObject *)given.zero_bounds))
        return misuse();
    given.entry_bytes = given.log->entry_bytes[given.number];
    given.width = (given.entry_bytes - (int)sizeof(Entry)) / 4;
    given.shard_bits = __builtin_ctzll((unsigned long long)given.per_shard);
    if (PyDataType_ELSIZE(given.entry_dtype) != given.entry_bytes || !set_shape(&given, shape))
        return misuse();
    if (!(given.logged_shards = PySet_New(NULL))) return NULL;
    Column *column = PyObject_New(Column, type);
    if (!column) return Py_DECREF(given.logged_shards), NULL;
    given.ob_base = column->ob_base;
    *column = given;
#define FOR_EACH_GIVEN(apply)                                                                   \
    apply(column->log), apply(column->dtype), apply(column->entry_dtype),                       \
        apply(column->zero_bounds), apply(column->indexes), apply(column->readers),             \
        apply(column->maps), apply(column->writers), apply(column->decode)
    FOR_EACH_GIVEN(Py_INCREF);
    return (PyObject *)column;
}

static void column_dealloc(Column *column) {
    FOR_EACH_GIVEN(Py_DECREF);
    Py_DECREF(column->logged_shards);
    PyObject_Free(column);
}

static PyObject *column_entries(Column *column, PyObject *const *args, Py_ssize_t count) {
    if (count < 2 || count > 3 || !Py_IS_TYPE(args[0], &PointType) || !is_int64_vector(args[1]))
        return misuse();
    PyArrayObject *indices = (PyArrayObject *)args[1];
    PyArrayObject *in_log = count == 3 ? (PyArrayObject *)args[2] : NULL;
    if (in_log && !(is_plain_array(args[2]) && PyArray_ISWRITEABLE(in_log) &&
                    PyArray_NBYTES(in_log) == PyArray_SIZE(indices)))
        return misuse();
    PyObject *entries = PyArray_Empty(1, PyArray_DIMS(indices),
                                      (PyArray_Descr *)Py_NewRef(column->entry_dtype), 0);
    unsigned states;
    if (entries && look_up(column, (Point *)args[0], PyArray_DATA(indices), PyArray_SIZE(indices),
                           args[1], PyArray_DATA((PyArrayObject *)entries), &states,
                           in_log ? PyArray_DATA(in_log) : NULL))
        return Py_BuildValue("NI", entries, states);
    Py_XDECREF(entries);
    return NULL;
}

static PyObject *column_state(Column *column, PyObject *const *args, Py_ssize_t count) {
    int64_t index;
    if (count != 2 || !Py_IS_TYPE(args[0], &PointType) || !as_int64(args[1], &index))
        return misuse();
    AnyEntry any;
    unsigned states;
    if (!look_up(column, (Point *)args[0], &index, 1, NULL, any.room, &states, NULL)) return NULL;
    return PyLong_FromLong(any.entry.state);
}

static PyObject *column_logged_shards(Column *column, PyObject *unused) {
    const Overlay *overlay = &column->log->overlay;
    int64_t added[RECENT_SHARDS], first, last;
    memset(added, -1, sizeof added);
    for (; column->noted_nodes < overlay->node_count; column->noted_nodes++) {
        if (!node_covers(overlay->nodes + column->noted_nodes, column->number, &first, &last))
            continue;
        for (int64_t shard = first >> column->shard_bits; shard <= last >> column->shard_bits;
             shard++) {
            if (added[shard % RECENT_SHARDS] == shard) continue;
            added[shard % RECENT_SHARDS] = shard;
            PyObject *number = PyLong_FromLongLong(shard);
            int failed = !number || PySet_Add(column->logged_shards, number);
            Py_XDECREF(number);
            if (failed) return NULL;
        }
    }
    return PySet_New(column->logged_shards);
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))column_##name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    FAST(entries), FAST(state), FAST(copy), FAST(read),
    {"logged_shards", (PyCFunction)column_logged_shards, METH_NOARGS, NULL},
    {0}};

PyTypeObject ColumnType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tastore._kernel.compiled.Column",
    .tp_basicsize = sizeof(Column), .tp_new = column_new, .tp_dealloc = (destructor)column_dealloc,
    .tp_methods = methods};
