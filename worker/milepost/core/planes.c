// Splits floats into planes and joins them again, with residuals and predictions. docs/format.md specifies all three.
#include "planes.h"

enum { RESIDUAL_BIAS = 0x18000, ERROR_CENTRE = 0x800, ERROR_ROTATION = 3, SAMPLED_COLUMNS = 128, SAMPLED_ROWS = 64 };
enum { PROFILE_MASK = ~15 };

INLINE uint16_t rotate_left(uint16_t value, int bits) { return value << bits | value >> (16 - bits); }

// Swaps zero and the predicted value, so that a zero's error is zero and an unused row stays constant.
INLINE uint16_t swap_with_zero(uint16_t top, uint16_t predicted) {
  return top == 0 || top == predicted ? top ^ predicted : top;
}

INLINE int32_t floor_of_mean(int32_t sum, int32_t count) { return count ? sum / count - (sum % count < 0) : 0; }

DISPATCHED(void, fit_profile, (struct segment segment, const u8 *original, u8 *low, u8 *scratch),
           (segment, original, low, scratch)) {
  size_t columns = segment.columns, rows = segment.length / 4 / columns, used_rows = 0;
  const u32 *matrix = (const u32 *)original;
  u16 *profile = (u16 *)low + rows * columns;
  // A row's value is the mean top half of its first elements, and a column's is its mean difference from that in a
  // sample of the rows. Zeros are left out of both.
  for (size_t row = 0; row < rows; row++) {
    int32_t sum = 0, count = 0;
    for (size_t n = 0; n < min(columns, SAMPLED_COLUMNS); n++) {
      int32_t top = matrix[row * columns + n] >> 16;
      sum += top, count += top != 0;
    }
    int32_t mean = floor_of_mean(sum, count) & PROFILE_MASK;
    profile[row] = mean - ERROR_CENTRE;
    used_rows += mean != 0;
  }
  u32 *restrict sums = memset(scratch, 0, 8 * columns), *restrict counts = (u32 *)scratch + columns;
  for (size_t row = 0, seen = 0, stride = 1 + used_rows / (SAMPLED_ROWS + 1); row < rows; row++) {
    uint16_t mean = profile[row] + ERROR_CENTRE;
    if (!mean || seen++ % stride) continue;
    for (size_t n = 0; n < columns; n++) {
      int32_t top = matrix[row * columns + n] >> 16;
      sums[n] += top ? top - mean : 0, counts[n] += top != 0;
    }
  }
  for (size_t n = 0; n < columns; n++) profile[rows + n] = floor_of_mean(sums[n], counts[n]) & PROFILE_MASK;
}

// In the next two functions, `transform` and `predicts` are constants. So each use becomes a loop without branches,
// which the compiler vectorises. `other` is a residual's base, or the columns' part of a profile.
INLINE void split_run(int transform, bool predicts, size_t count, const u8 *restrict original,
                      const u16 *restrict other, uint16_t row, u16 *restrict low, u8 *restrict rest,
                      u8 *restrict exponent) {
  for (size_t n = 0; n < count; n++) {
    uint16_t top;
    if (transform == FLOAT16) {
      top = ((const u16 *)original)[n];
    } else if (transform == FLOAT64) {
      for (int half = 0; half < 3; half++) low[3 * n + half] = ((const u16 *)original)[4 * n + half];
      top = ((const u16 *)original)[4 * n + 3];
    } else {
      uint32_t word = ((const u32 *)original)[n];
      if (transform == RESIDUAL) word += RESIDUAL_BIAS - ((uint32_t)other[n] << 16);
      low[n] = word, top = word >> 16;
    }
    if (predicts) {
      uint16_t predicted = row + other[n];
      top = rotate_left(swap_with_zero(top, predicted) - predicted, ERROR_ROTATION);
    }
    top = rotate_left(top, 1);
    rest[n] = top, exponent[n] = top >> 8;
  }
}

INLINE void join_run(int transform, bool predicts, size_t count, u8 *restrict original, const u16 *restrict other,
                     uint16_t row, const u16 *restrict low, const u8 *restrict rest, const u8 *restrict exponent) {
  for (size_t n = 0; n < count; n++) {
    uint16_t top = rotate_left(exponent[n] << 8 | rest[n], 15);
    if (predicts) {
      uint16_t predicted = row + other[n];
      top = swap_with_zero(rotate_left(top, 16 - ERROR_ROTATION) + predicted, predicted);
    }
    if (transform == FLOAT16) {
      ((u16 *)original)[n] = top;
    } else if (transform == FLOAT64) {
      for (int half = 0; half < 3; half++) ((u16 *)original)[4 * n + half] = low[3 * n + half];
      ((u16 *)original)[4 * n + 3] = top;
    } else {
      uint32_t word = (uint32_t)top << 16 | low[n];
      ((u32 *)original)[n] = transform == RESIDUAL ? word + ((uint32_t)other[n] << 16) - RESIDUAL_BIAS : word;
    }
  }
}

INLINE void convert_run(bool splits, int transform, bool predicts, u8 *original, const u16 *other, uint16_t row,
                        struct planes planes, size_t first, size_t count) {
  size_t width = transform & 0xF;
  u16 *low = (u16 *)(planes.low + (width - 2) * first);
  if (splits)
    split_run(transform, predicts, count, original + width * first, other, row, low, planes.rest, planes.exponent);
  else
    join_run(transform, predicts, count, original + width * first, other, row, low, planes.rest, planes.exponent);
}

INLINE void convert(bool splits, struct segment segment, u8 *original, const u8 *base, struct planes planes,
                    size_t first, size_t count) {
  if (segment.columns) {
    size_t columns = segment.columns, rows = segment.length / 4 / columns;
    const u16 *profile = (const u16 *)planes.low + rows * columns;
    for (size_t row = first / columns, column = first % columns; count; row++, column = 0) {
      size_t run = min(count, columns - column);
      convert_run(splits, FLOAT32, true, original, profile + rows + column, profile[row], planes, first, run);
      first += run, count -= run, planes.rest += run, planes.exponent += run;
    }
  } else if (segment.transform == RESIDUAL) {
    convert_run(splits, RESIDUAL, false, original, (const u16 *)base + first, 0, planes, first, count);
  } else if (segment.transform == FLOAT16) {
    convert_run(splits, FLOAT16, false, original, NULL, 0, planes, first, count);
  } else if (segment.transform == FLOAT32) {
    convert_run(splits, FLOAT32, false, original, NULL, 0, planes, first, count);
  } else {
    convert_run(splits, FLOAT64, false, original, NULL, 0, planes, first, count);
  }
}

DISPATCHED(void, split_planes,
           (struct segment segment, const u8 *original, const u8 *base, struct planes planes, size_t first,
            size_t count),
           (segment, original, base, planes, first, count)) {
  convert(true, segment, (u8 *)original, base, planes, first, count);
}

DISPATCHED(void, join_planes,
           (struct segment segment, u8 *original, const u8 *base, struct planes planes, size_t first, size_t count),
           (segment, original, base, planes, first, count)) {
  convert(false, segment, original, base, planes, first, count);
}
