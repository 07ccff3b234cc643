#pragma once

#include "planes.h"

// A difference's first plane ends with a bitmap of this size, which has a bit for each element.
INLINE size_t bitmap_bytes(size_t count) { return (count + 31) / 32 * 4; }

// Convert `count` elements from number `first` on, which is a multiple of 32. `original` and `base` are the starts of
// the segment and of its base. `rest` and `exponent` point at the next changed element's bytes, and need 8 bytes to
// spare after the last. Each returns the number of changed elements.
size_t split_differences(struct segment segment, const u8 *original, const u8 *base, struct planes planes, size_t first,
                         size_t count);
size_t join_differences(struct segment segment, u8 *original, const u8 *base, struct planes planes, size_t first,
                        size_t count);

// Some original bytes and their base. `width` is that of their floats, or 0 if only equality matters.
struct comparison {
  const u8 *original, *base;
  uint64_t length, width;
};

// Fills in three figures for each comparison. `Likeness` in codec/deltas.py describes them.
EXPORT void milepost_compare(const struct comparison *comparisons, size_t count, float *results);
