// Codes a pack straight from and to files, a block at a time, in memory that stays in the core's own cache.
//
// Python would need the GIL three times for each block, so it must use blocks that are too large for that cache.
// Each function returns a negated errno if a write fails. Any other failure is left for the caller to meet again.
#include "files.h"

#include <errno.h>
#include <unistd.h>

#include "block.h"
#include "planes.h"

// ZERO_RUN_BYTES of stores/buffers.py, halved.
enum { FAILED = 1, ZERO_SAMPLE_STRIDE = 32 << 10 };

// Where a block's original bytes are. A negative descriptor means that they are not wanted.
struct place {
  int64_t descriptor, offset;
};

int transfer(bool writes, int descriptor, u8 *data, size_t length, int64_t offset) {
  while (length) {
    ssize_t count = writes ? pwrite(descriptor, data, length, offset) : pread(descriptor, data, length, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count ? -errno : writes ? -EIO : END_OF_FILE;
    data += count, length -= count, offset += count;
  }
  return 0;
}

// A residual must lie right after its base. Any other block starts its buffer again.
INLINE size_t start_of(const u32 *header, const struct block *blocks, size_t number) {
  return number && header[2] == RESIDUAL ? blocks[number - 1].length : 0;
}

// The blocks have their lengths filled in. `buffer` has as much room as the coder's output.
EXPORT int milepost_encode_files(const struct coder *coder, struct block *blocks, size_t count, const u32 *headers,
                                 const struct place *places, int pack, u8 *buffer) {
  struct measurement measurement = coder->measurement;
  for (size_t number = 0, written = 0; number < count; written += blocks[number++].stored_length) {
    struct block *block = blocks + number;
    size_t start = start_of(headers, blocks, number);
    if (start + block->length > coder->room) return FAILED;
    if (transfer(false, places[number].descriptor, buffer + start, block->length, places[number].offset)) return FAILED;
    block->input = buffer + start;
    if (encode_block(coder, blocks, number, &headers, &measurement, coder->out)) return FAILED;
    int status = transfer(true, pack, coder->out, block->stored_length, written);
    if (status) return status;
  }
  return SUCCESS;
}

static bool may_have_zero_runs(const u8 *data, size_t length) {
  for (size_t at = 0; at + ZERO_SAMPLE_STRIDE <= length; at += ZERO_SAMPLE_STRIDE)
    if (!*(const u64 *)(data + at)) return true;
  return false;
}

// Returns how many blocks it has finished. It stops at one that may have a run of zeros, which should become a hole.
EXPORT int milepost_decode_files(const struct coder *coder, struct block *blocks, size_t count,
                                 const struct place *places, int pack, int64_t offset, u8 *buffer) {
  size_t number = 0;
  for (; number < count; offset += blocks[number++].stored_length) {
    struct block *block = blocks + number;
    if (block->stored_length < 12 || block->stored_length > coder->room) break;
    if (transfer(false, pack, buffer, block->stored_length, offset)) break;
    u8 *out = coder->out + start_of((const u32 *)(block->input = buffer), blocks, number);
    if (decode_block(coder, blocks, number, out)) break;
    if (places[number].descriptor < 0) continue;
    if (may_have_zero_runs(out, block->length)) break;
    int status = transfer(true, places[number].descriptor, out, block->length, places[number].offset);
    if (status) return status;
  }
  return number;
}
