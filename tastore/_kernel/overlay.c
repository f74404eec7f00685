/* A hash table from elements to their entries in the log. It keeps superseded entries too, so a
 * reader goes on seeing the commit at which it began, whatever other threads replay meanwhile.
 *
 * BLOCK_ENTRIES consecutive elements of one record share a node: an op on millions stays small.
 */
#include "kernel.h"

static uint64_t key_of(int column, int64_t index, bool is_block) {
    return (uint64_t)column << 33 | (uint64_t)is_block << 32 | (uint64_t)index;
}

static uint64_t home_of(const Overlay *overlay, uint64_t key) {
    return key * 0x9E3779B97F4A7C15ULL >> (64 - overlay->slot_bits);
}

static Slot *slot_of(const Overlay *overlay, uint64_t key) {
    uint64_t mask = (1ULL << overlay->slot_bits) - 1;
    uint64_t at = home_of(overlay, key);
    while (overlay->slots[at].node && overlay->nodes[overlay->slots[at].node - 1].key != key)
        at = (at + 1) & mask;
    return overlay->slots + at;
}

static bool make_room(Overlay *overlay) {
    if (overlay->node_count == overlay->node_room) {
        uint32_t room = MOST(64, 2 * overlay->node_room);
        Node *nodes = room > overlay->node_room ? realloc(overlay->nodes, room * sizeof(Node)) : NULL;
        if (!nodes) return false;
        overlay->nodes = nodes;
        overlay->node_room = room;
    }
    if (2ULL * (overlay->key_count + 1) > 1ULL << overlay->slot_bits) {
        uint32_t bits = MOST(7, overlay->slot_bits + 1);
        Slot *slots = calloc(1ULL << bits, sizeof(Slot));
        if (!slots) return false;
        free(overlay->slots);
        overlay->slots = slots;
        overlay->slot_bits = bits;
        for (uint32_t k = 0; k < overlay->node_count; k++)
            *slot_of(overlay, overlay->nodes[k].key) =
                (Slot){k + 1, (uint32_t)overlay->nodes[k].position};
    }
    return true;
}

bool overlay_add(Overlay *overlay, int column, int64_t index, bool is_block, int64_t position) {
    if (!make_room(overlay)) {
        PyErr_NoMemory();
        return false;
    }
    uint64_t key = key_of(column, index, is_block);
    Slot *slot = slot_of(overlay, key);
    overlay->nodes[overlay->node_count] = (Node){key, position, slot->node};
    overlay->key_count += !slot->node;
    overlay->has_blocks |= is_block;
    *slot = (Slot){++overlay->node_count, (uint32_t)position};
    return true;
}

static int64_t latest(const Overlay *overlay, uint64_t key, int64_t before) {
    for (uint32_t at = slot_of(overlay, key)->node; at; at = overlay->nodes[at - 1].earlier)
        if (overlay->nodes[at - 1].position < before) return overlay->nodes[at - 1].position;
    return 0;
}

/* The position of the element's last entry before that place in the log, or 0. */
int64_t overlay_find(const Overlay *overlay, int column, int64_t index, int entry_bytes,
                     int64_t before) {
    if (!overlay->node_count || index < 0 || index >= MAX_SIZE) return 0;
    int64_t alone = latest(overlay, key_of(column, index, false), before);
    if (!overlay->has_blocks) return alone;
    int64_t within = index % BLOCK_ENTRIES;
    int64_t block = latest(overlay, key_of(column, index - within, true), before);
    return block > alone ? block + within * entry_bytes : alone;
}

/* Finding an element misses the cache for its slot, and then for its node and its entry. */
void overlay_prefetch_slot(const Overlay *overlay, int column, int64_t index) {
    if (overlay->node_count)
        __builtin_prefetch(overlay->slots + home_of(overlay, key_of(column, index, false)));
}

void overlay_prefetch_entry(const Overlay *overlay, int column, int64_t index, const char *log) {
    Slot slot = {0, 0};
    if (overlay->node_count) slot = overlay->slots[home_of(overlay, key_of(column, index, false))];
    if (!slot.node) return;
    __builtin_prefetch(overlay->nodes + slot.node - 1);
    __builtin_prefetch(log + slot.hint);
    __builtin_prefetch(log + slot.hint + sizeof(Entry) - 1);
}

/* Tell whether a node belongs to the column, and give its first and last element. */
bool node_covers(const Node *node, int column, int64_t *first, int64_t *last) {
    *first = (int64_t)(node->key & UINT32_MAX);
    *last = *first + (node->key >> 32 & 1 ? BLOCK_ENTRIES - 1 : 0);
    return node->key >> 33 == (uint64_t)column;
}
