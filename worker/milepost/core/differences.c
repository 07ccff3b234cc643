// Codes floats as their differences from a base, as docs/format.md specifies, and estimates what that would save.
#include "differences.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { RUN = 2048, SAMPLES = 4096 };
static const uint64_t LOW_BITS = 0x0101010101010101;

// The differences 0, -1, 1, -2 become 0, 1, 2, 3. An element of 16 bits is treated as a word's top half.
INLINE uint32_t zigzag(size_t width, const u8 *original, const u8 *base, size_t n) {
  if (width == 2) {
    uint16_t difference = ((const u16 *)original)[n] - ((const u16 *)base)[n];
    return (uint32_t)(uint16_t)(difference << 1 ^ -(difference >> 15)) << 16;
  }
  uint32_t difference = ((const u32 *)original)[n] - ((const u32 *)base)[n];
  return difference << 1 ^ -(difference >> 31);
}

// The two bytes of each top half of a run, and 0xFF for each that is not zero. Beyond the run, all are zero.
struct run {
  u8 lows[RUN], highs[RUN], changed[RUN];
};

INLINE void subtract_run(size_t width, size_t count, const u8 *restrict original, const u8 *restrict base,
                         u16 *restrict low, struct run *restrict run) {
  for (size_t n = 0; n < count; n++) {
    uint32_t word = zigzag(width, original, base, n);
    uint16_t top = word >> 16;
    if (width == 4) low[n] = word;
    run->lows[n] = top, run->highs[n] = top >> 8, run->changed[n] = -(top != 0);
  }
  for (size_t n = count; n % 32; n++) run->lows[n] = run->highs[n] = run->changed[n] = 0;
}

INLINE void add_run(size_t width, size_t count, u8 *restrict original, const u8 *restrict base, const u16 *restrict low,
                    const struct run *restrict run) {
  for (size_t n = 0; n < count; n++) {
    uint16_t top = run->highs[n] << 8 | run->lows[n];
    if (width == 2) {
      ((u16 *)original)[n] = ((const u16 *)base)[n] + (uint16_t)(top >> 1 ^ -(top & 1));
    } else {
      uint32_t word = (uint32_t)top << 16 | low[n];
      ((u32 *)original)[n] = ((const u32 *)base)[n] + (word >> 1 ^ -(word & 1));
    }
  }
}

#ifdef __x86_64__
FOR_VECTOR static size_t gather_by_eights(const struct run *run, size_t bytes, u8 *bitmap, u8 *lows, u8 *highs) {
  size_t kept = 0;
  for (size_t n = 0; n < bytes; n++) {
    uint64_t mask = ((const u64 *)run->changed)[n];
    *(u64 *)(lows + kept) = _pext_u64(((const u64 *)run->lows)[n], mask);
    *(u64 *)(highs + kept) = _pext_u64(((const u64 *)run->highs)[n], mask);
    kept += __builtin_popcount(bitmap[n] = _pext_u64(mask, LOW_BITS));
  }
  return kept;
}

FOR_VECTOR static size_t scatter_by_eights(struct run *run, size_t bytes, const u8 *bitmap, const u8 *lows,
                                           const u8 *highs) {
  size_t taken = 0;
  for (size_t n = 0; n < bytes; n++) {
    uint64_t mask = _pdep_u64(bitmap[n], LOW_BITS) * 0xFF;
    ((u64 *)run->lows)[n] = _pdep_u64(*(const u64 *)(lows + taken), mask);
    ((u64 *)run->highs)[n] = _pdep_u64(*(const u64 *)(highs + taken), mask);
    taken += __builtin_popcount(bitmap[n]);
  }
  return taken;
}
#endif

// Writes `bytes` of the bitmap, and moves the changed elements' bytes together. Returns their number.
INLINE size_t gather(const struct run *run, size_t bytes, u8 *bitmap, u8 *lows, u8 *highs) {
#ifdef __x86_64__
  if (instruction_set != BASELINE) return gather_by_eights(run, bytes, bitmap, lows, highs);
#endif
  size_t kept = 0;
  for (size_t n = 0; n < bytes; n++) {
    // The product has the lowest bit of each byte in its top byte.
    if (!(bitmap[n] = (((const u64 *)run->changed)[n] & LOW_BITS) * 0x0102040810204080 >> 56)) continue;
    for (size_t at = 8 * n; at < 8 * n + 8; at++)
      lows[kept] = run->lows[at], highs[kept] = run->highs[at], kept += run->changed[at] & 1;
  }
  return kept;
}

INLINE size_t scatter(struct run *run, size_t bytes, const u8 *bitmap, const u8 *lows, const u8 *highs) {
#ifdef __x86_64__
  if (instruction_set != BASELINE) return scatter_by_eights(run, bytes, bitmap, lows, highs);
#endif
  size_t taken = 0;
  memset(run->lows, 0, 8 * bytes), memset(run->highs, 0, 8 * bytes);
  for (size_t n = 0; n < bytes; n++) {
    for (unsigned bits = bitmap[n]; bits; bits &= bits - 1, taken++) {
      size_t at = 8 * n + __builtin_ctz(bits);
      run->lows[at] = lows[taken], run->highs[at] = highs[taken];
    }
  }
  return taken;
}

// `splits` and `width` are constants, so that each use becomes loops without branches.
INLINE size_t convert(bool splits, size_t width, size_t length, u8 *original, const u8 *base, struct planes planes,
                      size_t first, size_t count) {
  struct run run;
  size_t changed = 0;
  u8 *bitmap = planes.low + (width - 2) * (length / width);
  for (size_t end = first + count; first < end; first += RUN) {
    size_t size = min(RUN, end - first), at = width * first;
    u16 *low = (u16 *)(planes.low + (width - 2) * first);
    u8 *lows = planes.rest + changed, *highs = planes.exponent + changed;
    if (splits) {
      subtract_run(width, size, original + at, base + at, low, &run);
      changed += gather(&run, bitmap_bytes(size), bitmap + first / 8, lows, highs);
    } else {
      changed += scatter(&run, bitmap_bytes(size), bitmap + first / 8, lows, highs);
      add_run(width, size, original + at, base + at, low, &run);
    }
  }
  return changed;
}

DISPATCHED(size_t, split_differences,
           (struct segment segment, const u8 *original, const u8 *base, struct planes planes, size_t first,
            size_t count),
           (segment, original, base, planes, first, count)) {
  return width_of(segment) == 2 ? convert(true, 2, segment.length, (u8 *)original, base, planes, first, count)
                                : convert(true, 4, segment.length, (u8 *)original, base, planes, first, count);
}

DISPATCHED(size_t, join_differences,
           (struct segment segment, u8 *original, const u8 *base, struct planes planes, size_t first, size_t count),
           (segment, original, base, planes, first, count)) {
  return width_of(segment) == 2 ? convert(false, 2, segment.length, original, base, planes, first, count)
                                : convert(false, 4, segment.length, original, base, planes, first, count);
}

// Within 0.001, since the core does without libm.
static float logarithm(uint32_t value) {
  unsigned whole = highest_bit(value);
  float x = (float)value / (1u << whole) - 1;
  return whole + x + x * (1 - x) * (0.4227f - 0.1563f * x);
}

// The bits that the counted bytes would take. A Huffman code spends at least one on each, unless all are the same.
static float bits_of(const uint32_t counts[256], uint32_t total) {
  float bits = 0, of_total = total ? logarithm(total) : 0;
  for (int value = 0; value < 256; value++)
    if (counts[value]) bits += counts[value] * (of_total - logarithm(counts[value]));
  return bits > 0 && bits < total ? total : bits;
}

EXPORT void milepost_compare(const struct comparison *comparisons, size_t count, float *results) {
  for (const struct comparison *c = comparisons; c < comparisons + count; c++, results += 3) {
    results[0] = results[1] = results[2] = 0;
    if (!memcmp(c->original, c->base, c->length)) continue;
    results[0] = 1;
    if (!c->width) continue;
    uint32_t counts[4][256] = {0}, sampled = 0, changed = 0;
    size_t elements = c->length / c->width;
    // The stride is odd, so that the samples do not all fall in a few columns of a matrix.
    for (size_t n = 0, stride = elements / SAMPLES | 1; n < elements; n += stride, sampled++) {
      uint16_t top = *(const u16 *)(c->original + c->width * (n + 1) - 2);
      uint16_t difference = zigzag(c->width, c->original, c->base, n) >> 16;
      counts[0][(u8)(top << 1 | top >> 15)]++, counts[1][(u8)(top >> 7)]++;
      if (difference) changed++, counts[2][(u8)difference]++, counts[3][difference >> 8]++;
    }
    float bitmap = sampled * logarithm(sampled) - (changed ? changed * logarithm(changed) : 0) -
                   (changed < sampled ? (sampled - changed) * logarithm(sampled - changed) : 0);
    results[1] = (bits_of(counts[0], sampled) + bits_of(counts[1], sampled)) / sampled;
    results[2] = (bitmap + bits_of(counts[2], changed) + bits_of(counts[3], changed)) / sampled;
  }
}
