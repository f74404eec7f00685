/* Compiled once for each VARIANT, with the flags of that instruction set. */
#include "hash.h"

#define XXH_INLINE_ALL
#include <arrow/vendored/xxhash/xxhash.h>

_Static_assert(sizeof(XXH3_state_t) <= sizeof(HashState), "HashState is too small");

static uint64_t whole(const void *data, size_t length, uint64_t seed) {
    return XXH3_64bits_withSeed(data, length, seed);
}

static void start(HashState *state) { XXH3_64bits_reset((XXH3_state_t *)state); }

static void add(HashState *state, const void *data, size_t length) {
    XXH3_64bits_update((XXH3_state_t *)state, data, length);
}

static uint64_t finish(const HashState *state) {
    return XXH3_64bits_digest((const XXH3_state_t *)state);
}

#define DEFINE_NAMED(variant) const Hasher hasher_##variant = {#variant, whole, start, add, finish}
#define DEFINE(variant) DEFINE_NAMED(variant)
DEFINE(VARIANT);
