// The core's interface for coding a batch of blocks. codec/core/lane.py is its caller.
#pragma once

#include "statistics.h"

enum algorithm { NONE, ZSTD, DEFLATE, OTHER_ALGORITHM };

// What went wrong. `Fault` in codec/block.py has the messages.
enum status {
  SUCCESS,
  LIBRARY_FAILED,
  NO_ROOM,
  BAD_STORED_CRC,
  BAD_ORIGINAL_CRC,
  BAD_SEGMENT_COUNT,
  BAD_SEGMENT,
  BAD_SEGMENT_SUM,
  BAD_FRAME_SUM,
  BAD_FRAME_SIZE,
  BAD_BITMAP,
  BAD_BASE,
};

// Has a general library work on one frame. To compress, it returns the size, or 0 if that exceeds `room`.
// To decompress, it fills `room` exactly. It returns -1 if it fails.
enum request { COMPRESS_PLANE, COMPRESS_UNTYPED, DECOMPRESS };
typedef int64_t library_call(int request, const u8 *in, size_t size, u8 *out, size_t room);

// How a batch is coded, and the memory for it.
struct coder {
  uint64_t algorithm, frame_bytes, reduces;
  library_call *library;
  u8 *scratch; // of milepost_scratch_bytes()
  u8 *out;
  uint64_t room;
  struct measurement measurement; // What the encoder measures in the original bytes.
};

// A block's sizes and checksums. `input` is its original bytes for the encoder, and its stored bytes for the decoder.
struct block {
  const u8 *input;
  uint64_t length, stored_length, crc, stored_crc;
  const u8 *base; // Null unless it is coded against bytes outside the batch. A block's length of them is readable.
};

EXPORT size_t milepost_scratch_bytes(void);

// Writes the stored blocks end to end, and fills in their sizes and checksums. For each block, `headers` has the start
// of its header: the number of segments, and two words for each.
EXPORT int milepost_encode(const struct coder *coder, struct block *blocks, size_t count, const u32 *headers);

// Writes the original bytes end to end. It checks each block's stored bytes before it decodes them, and the result
// after.
EXPORT int milepost_decode(const struct coder *coder, const struct block *blocks, size_t count);

// The same for one of the blocks, to a place in the coder's output. The encoder moves `headers` on to the next block's.
enum status encode_block(const struct coder *coder, struct block *blocks, size_t number, const u32 **headers,
                         struct measurement *measurement, u8 *out);
enum status decode_block(const struct coder *coder, const struct block *blocks, size_t number, u8 *out);
