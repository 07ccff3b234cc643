// Drives the core with buffers of exactly the right sizes, so that a sanitizer sees any access outside them.
//
// An input is a byte each for the target, the algorithm and the frame size, a u32, and data. With libFuzzer, that
// provides `main`. Otherwise inputs come from standard input, each after its length, and a digest of each result is
// printed, so that builds for different processors can be compared.
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "block.h"
#include "crc32.h"
#include "differences.h"
#include "frames.h"

int milepost_limit_instruction_set(int highest);

// Decoding is limited to a little more than one Zstandard block, since a fuzzer would spend its time on larger sizes.
enum { DECODE_BLOCK, DECODE_FRAME, ROUND_TRIP, TARGETS, PREFIX_BYTES = 7, MAX_DECODED_BYTES = 140000 };

static u8 *copy_of(const u8 *data, size_t size) { return memcpy(malloc(size), data, size); }

// Stands in for the general libraries. It compresses nothing, and refuses every frame.
static int64_t no_library(int request, const u8 *in, size_t size, u8 *out, size_t room) {
  update_crc32(0, in, size);
  memset(out, 0, room);
  return request == DECOMPRESS ? -1 : 0;
}

static uint32_t decode_stored(struct coder coder, const u8 *stored, size_t size) {
  // The index agrees with the block's header, and a plain block comes first to be the base of a residual.
  size_t length = 0;
  for (size_t n = 0; size >= 4 && n < *(const u32 *)stored && 8 + 8 * n <= size; n++)
    length = min(MAX_DECODED_BYTES, length + ((const u32 *)stored)[1 + 2 * n]);
  size_t base_length = max(1, length / 2);
  u8 *zeros = calloc(1, max(base_length, length)), *base = malloc(2 * base_length + 16);
  struct block blocks[2] = {{.input = zeros}, {stored, length, size, 0, update_crc32(0, stored, size), NULL}};
  coder.out = base, coder.room = 2 * base_length + 16;
  assert(milepost_encode(&coder, blocks, 1, (u32[]){1, base_length, 1}) == SUCCESS);
  if (size < 12 || ((const u32 *)stored)[2] != RESIDUAL) blocks[1].base = zeros;
  blocks[0].input = base, coder.out = malloc(coder.room = base_length + length);
  int status = milepost_decode(&coder, blocks, 2);
  uint32_t digest = status == BAD_ORIGINAL_CRC ? update_crc32(0, coder.out, coder.room) : (uint32_t)status;
  free(zeros), free(base), free(coder.out);
  return digest;
}

static uint32_t decode_frame(struct coder coder, const u8 *coded, size_t size, size_t length) {
  u8 *plain = malloc(length);
  bool decodes = (coder.algorithm == DEFLATE ? decode_deflate : decode_zstd)(coded, size, plain, length);
  uint32_t digest = decodes ? update_crc32(0, plain, length) : 0;
  free(plain);
  return digest;
}

// `word` is the segment's transform and columns. A residual's base is the first half of the same data, and a
// difference's is that data with two of every three words reversed.
static uint32_t round_trip(struct coder coder, const u8 *data, size_t size, uint32_t word) {
  u8 *base = word == DIFFERENCE16 || word == DIFFERENCE32 ? malloc(size) : NULL;
  for (size_t n = 0; base && n < size; n++) base[n] = data[n / 8 % 3 ? size - 1 - n : n];
  struct block blocks[2] = {{.input = data}, {.input = data, .base = base}};
  float likeness[3];
  if (base && size >= 4) milepost_compare(&(struct comparison){data, base, size, word & 0xF}, 1, likeness);
  if (word == UNCHANGED) return 0;
  u8 *stored = coder.out = malloc(coder.room = 2 * size + 128);
  // The range starts at an odd address, and has a type of its own, whatever the segment's is.
  struct float_range range = {1, 1, size ? (size - 1) / 8 * 8 : 0, size % (FP8_E4M3FN + 1)};
  struct statistics statistics = {0};
  coder.measurement = (struct measurement){&range, &range + 1, &statistics};
  uint32_t digest = milepost_encode(&coder, blocks, 2, (u32[]){1, size / 2, 1, 1, size, word});
  if (digest == SUCCESS) {
    for (size_t n = 0, offset = 0; n < 2; offset += blocks[n++].stored_length)
      blocks[n].input = copy_of(stored + offset, blocks[n].stored_length);
    coder.out = malloc(coder.room = size / 2 + size);
    assert(milepost_decode(&coder, blocks, 2) == SUCCESS && !memcmp(coder.out + size / 2, data, size));
    digest = blocks[1].stored_crc + (uint32_t)statistics.nans + 3 * (uint32_t)statistics.infinities;
    free(coder.out), free((u8 *)blocks[0].input), free((u8 *)blocks[1].input);
  }
  free(stored), free(base);
  return digest;
}

// Runs the input with every instruction set, and requires the same result from each.
static uint32_t run(const u8 *input, size_t size) {
  static u8 *scratch;
  if (size < PREFIX_BYTES) return 0;
  if (!scratch) scratch = malloc(milepost_scratch_bytes());
  struct coder coder = {input[1] % 3, 4096 << input[2] % 11, true, no_library, scratch, NULL, 0, {0}};
  uint32_t word = *(const u32 *)(input + 3), first = 0;
  u8 *data = copy_of(input + PREFIX_BYTES, size -= PREFIX_BYTES);
  for (int level = BASELINE; milepost_limit_instruction_set(level) == level; level++) {
    uint32_t digest = input[0] % TARGETS == DECODE_BLOCK   ? decode_stored(coder, data, size)
                      : input[0] % TARGETS == DECODE_FRAME ? decode_frame(coder, data, size, word % MAX_DECODED_BYTES)
                                                           : round_trip(coder, data, size, word);
    assert(level == BASELINE || digest == first);
    first = digest;
  }
  free(data);
  return first;
}

#ifdef WITH_LIBFUZZER
int LLVMFuzzerTestOneInput(const u8 *input, size_t size) { return run(input, size), 0; }
#else
int main(void) {
  for (uint32_t size; fread(&size, 4, 1, stdin);) {
    u8 *input = malloc(size);
    assert(fread(input, 1, size, stdin) == size);
    printf("%u\n", run(input, size));
    free(input);
  }
}
#endif
