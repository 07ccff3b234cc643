// Chooses Huffman codes, and builds the tables that decode them. Zstandard and Deflate frames both use these.
#include "huffman.h"

#include <stdlib.h>

enum { RUN_BYTES = 64, PROBED_RUNS = 16, SAMPLED_RUNS = 256, MAX_GUESSED_SYMBOLS = 24 };

// Counts the bytes in about this many runs, spread over the data, or all bytes if there are not many more.
// Returns how many it counted.
static size_t count_bytes(const u8 *data, size_t length, size_t runs, uint32_t counts[256]) {
  uint32_t partial[4][256] = {0}; // Four tables, so that a repeated byte does not wait for its own last increment.
  size_t stride = (length / RUN_BYTES / runs | 1) * RUN_BYTES, start = 0, total = 0;
  for (; start + RUN_BYTES <= length; start += stride, total += RUN_BYTES)
    for (size_t n = 0; n < RUN_BYTES; n += 4)
      for (int table = 0; table < 4; table++) partial[table][data[start + n + table]]++;
  for (; start < length; start++, total++) partial[0][data[start]]++;
  for (int byte = 0; byte < 256; byte++)
    counts[byte] = partial[0][byte] + partial[1][byte] + partial[2][byte] + partial[3][byte];
  return total;
}

bool may_compress(const u8 *data, size_t length) {
  uint32_t counts[256];
  uint64_t total = count_bytes(data, length, PROBED_RUNS, counts), equal_pairs = 0;
  for (int byte = 0; byte < 256; byte++) equal_pairs += (uint64_t)counts[byte] * (counts[byte] - 1);
  // If two bytes are equal less than once in 215 times, each has over 7.75 bits of entropy, and 1/32 cannot be saved.
  return 215 * equal_pairs > total * (total - 1);
}

// Gives a count of 1 to each byte that the sample missed but that may occur: zero if it does, and all from the lowest
// other byte to the highest. Returns how many those are.
DISPATCHED(size_t, add_unsampled, (const u8 *data, size_t length, uint32_t counts[256]), (data, length, counts)) {
  u8 lowest = 255, below_lowest_nonzero = 255, highest = 0;
  for (size_t n = 0; n < length; n++) {
    u8 byte = data[n], below = byte - 1;
    lowest = byte < lowest ? byte : lowest;
    below_lowest_nonzero = below < below_lowest_nonzero ? below : below_lowest_nonzero;
    highest = byte > highest ? byte : highest;
  }
  size_t added = 0;
  for (int byte = lowest; byte <= highest; byte = max(byte, below_lowest_nonzero) + 1)
    if (!counts[byte]) counts[byte] = 1, added++;
  return added;
}

// The same for only the bytes that do occur. It is slower, and spends no codes on others.
static void add_present(const u8 *data, size_t length, uint32_t counts[256]) {
  u8 is_present[256] = {0};
#pragma GCC unroll 8
  for (size_t n = 0; n < length; n++) is_present[data[n]] = 1;
  for (int byte = 0; byte < 256; byte++) counts[byte] = max(counts[byte], is_present[byte]);
}

static int ascending(const void *a, const void *b) { return *(const uint32_t *)a < *(const uint32_t *)b ? -1 : 1; }

// The package-merge algorithm, which finds the best lengths that do not exceed TABLE_BITS.
static void best_lengths(const uint32_t counts[256], u8 lengths[256]) {
  uint32_t leaves[256], weights[2][512]; // A leaf has its count above its byte.
  bool is_leaf[TABLE_BITS][512];
  size_t count = 0, items = 0;
  for (int byte = 0; byte < 256; byte++)
    if (counts[byte]) leaves[count++] = counts[byte] << 8 | byte;
  if (count == 1) leaves[count++] = (leaves[0] & 0xFF) ^ 1;
  qsort(leaves, count, sizeof *leaves, ascending);
  // Each level merges the leaves with the packages, which are pairs of the level before, in the order of weight.
  for (int level = 0; level < TABLE_BITS; level++) {
    const uint32_t *before = weights[!(level & 1)];
    size_t packages = items / 2, leaf = 0, package = 0;
    for (items = 0; items < count + packages; items++) {
      uint32_t of_leaf = leaf < count ? leaves[leaf] >> 8 : UINT32_MAX;
      uint32_t of_package = package < packages ? before[2 * package] + before[2 * package + 1] : UINT32_MAX;
      is_leaf[level][items] = of_leaf <= of_package;
      weights[level & 1][items] = is_leaf[level][items] ? (leaf++, of_leaf) : (package++, of_package);
    }
  }
  // A byte's length is the number of times that it occurs in the lightest 2 * count - 2 items of the last level.
  memset(lengths, 0, 256);
  for (size_t level = TABLE_BITS, taken = 2 * count - 2; level--;) {
    size_t leaf = 0;
    for (size_t item = 0; item < taken; item++)
      if (is_leaf[level][item]) lengths[leaves[leaf++] & 0xFF]++;
    taken = 2 * (taken - leaf);
  }
}

size_t choose_lengths(const u8 *data, size_t length, u8 lengths[256]) {
  // Counting every byte takes as long as coding it. A sample does as well, if the bytes that it missed get a code too.
  uint32_t counts[256], guessed[256];
  uint64_t total = count_bytes(data, length, SAMPLED_RUNS, counts), bits = 0;
  memcpy(guessed, counts, sizeof counts);
  if (total < length && add_unsampled(data, length, guessed) > MAX_GUESSED_SYMBOLS)
    add_present(data, length, counts);
  else
    memcpy(counts, guessed, sizeof counts);
  best_lengths(counts, lengths);
  for (int byte = 0; byte < 256; byte++) bits += (uint64_t)counts[byte] * lengths[byte];
  return bits * length / total / 8;
}

void build_table(const struct huffman_code *code, bool lowest_first, struct decoding_table *table) {
  u8 bytes[256];
  size_t count = 0, shortest = TABLE_BITS;
  for (int byte = 0; byte < 256; byte++)
    if (code->lengths[byte] && code->lengths[byte] <= TABLE_BITS)
      bytes[count++] = byte, shortest = min(shortest, code->lengths[byte]);
  memset(table, 0, sizeof *table);
  // An entry is its first symbol, followed by what a narrower table has for the remaining bits.
  for (unsigned width = 1; width <= TABLE_BITS; width++) {
    if (width + shortest > TABLE_BITS && width < TABLE_BITS) continue; // No code leaves this many bits.
    for (size_t n = 0; n < count; n++) {
      unsigned length = code->lengths[bytes[n]], bits = code->bits[bytes[n]], left = width - length;
      if (length > width) continue;
      uint64_t *target = table->by_width + (1 << width) + (lowest_first ? bits : bits << left);
      for (unsigned index = 0; index < 1u << left; index++, target += lowest_first ? 1 << length : 1) {
        uint64_t others = table->by_width[(1 << left) + index], sizes = (others & 0xFFFF) + (1 << 8 | length);
        if (symbol_count(others) == MAX_ENTRY_SYMBOLS) sizes -= 1 << 8 | code->lengths[others >> 56];
        *target = others >> 16 << 24 | (uint64_t)bytes[n] << 16 | sizes;
      }
    }
  }
}
