#pragma once

#include "common.h"

// `Transform` in codec/block.py describes these.
enum transform { BYTES = 1, FLOAT16 = 2, FLOAT32 = 4, FLOAT64 = 8, RESIDUAL = 0x14 };
enum { DIFFERENCE16 = 0x22, DIFFERENCE32 = 0x24, UNCHANGED = 0x31 };

// A range of a block whose elements all have one type. If it has columns, it is a predicted matrix.
struct segment {
  size_t length, transform, columns;
};

// A segment's whole low plane, which ends with the profile if it has one, and a place in each of its other planes.
struct planes {
  u8 *low, *rest, *exponent;
};

INLINE size_t width_of(struct segment segment) { return segment.transform & 0xF; }

// Writes a predicted segment's profile. `scratch` needs eight bytes for each column.
void fit_profile(struct segment segment, const u8 *original, u8 *low, u8 *scratch);

// Convert `count` elements from number `first` on, whose bytes `rest` and `exponent` point at. `original` is the start
// of the segment, and `base` that of the bf16 block which a residual depends on.
void split_planes(struct segment segment, const u8 *original, const u8 *base, struct planes planes, size_t first,
                  size_t count);
void join_planes(struct segment segment, u8 *original, const u8 *base, struct planes planes, size_t first,
                 size_t count);
