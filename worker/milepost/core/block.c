// Encodes and decodes stored blocks, as docs/format.md specifies them. The decoder trusts none of its input.
#include "block.h"

#include "constant_runs.h"
#include "crc32.h"
#include "differences.h"
#include "frames.h"
#include "huffman.h"
#include "planes.h"

enum { BLOCK_BYTES = 4 << 20, MAX_SEGMENTS = 64, MIN_SIDE = 32 };
enum { MAX_SQUEEZED_FRAME_BYTES = 256 << 10, SIZE_BITS = 19, SMALLEST_CODED_PLANE = 256 };

#define TRY(call)                                                                                                      \
  do {                                                                                                                 \
    enum status status = (call);                                                                                       \
    if (status) return status;                                                                                         \
  } while (0)

// The scratch memory has a squeezed frame; a coded frame or a segment's decoded planes; and a difference's planes.
EXPORT size_t milepost_scratch_bytes(void) {
  return MAX_SQUEEZED_FRAME_BYTES + ZSTD_ROOM(BLOCK_BYTES) + BLOCK_BYTES + BLOCK_BYTES / 8;
}
INLINE u8 *after_squeezed(const struct coder *coder) { return coder->scratch + MAX_SQUEEZED_FRAME_BYTES; }
INLINE u8 *after_coded(const struct coder *coder) { return after_squeezed(coder) + ZSTD_ROOM(BLOCK_BYTES); }

struct header {
  struct segment segments[MAX_SEGMENTS];
  size_t count, frames, original_bytes, planes_bytes;
  size_t segments_end, length; // The frames' words lie between these two offsets.
};

// The next frame of a stored block: its word in the header, and its bytes.
struct cursor {
  u32 *word;
  u8 *data;
};

INLINE bool is_difference(struct segment segment) {
  return segment.transform == DIFFERENCE16 || segment.transform == DIFFERENCE32;
}

static size_t plane_size(struct segment segment, int plane) {
  if (segment.transform == BYTES) return plane ? 0 : segment.length;
  size_t count = segment.length / width_of(segment);
  size_t profile = segment.columns ? 2 * (count / segment.columns + segment.columns) : 0;
  return plane ? count : segment.length - 2 * count + (is_difference(segment) ? bitmap_bytes(count) : profile);
}

INLINE size_t frames_in(size_t size, size_t frame_bytes) { return (size + frame_bytes - 1) / frame_bytes; }

static bool is_possible(struct segment segment, size_t segments) {
  size_t transform = segment.transform, row_bytes = 4 * segment.columns;
  bool is_known = transform == BYTES || transform == FLOAT16 || transform == FLOAT32 || transform == FLOAT64;
  if (!(is_known || ((transform == RESIDUAL || is_difference(segment)) && segments == 1))) return false;
  if (!segment.length || segment.length % width_of(segment)) return false;
  return !row_bytes || (transform == FLOAT32 && segment.length % row_bytes == 0 &&
                        min(segment.length / row_bytes, segment.columns) >= MIN_SIDE);
}

static enum status parse_segments(const u32 *words, size_t available, size_t frame_bytes, struct header *header) {
  size_t count = header->count = available < 4 ? 0 : words[0];
  header->segments_end = 4 + 8 * count;
  if (!count || count > MAX_SEGMENTS || header->segments_end > available) return BAD_SEGMENT_COUNT;
  header->frames = header->original_bytes = header->planes_bytes = 0;
  for (size_t n = 0; n < count; n++) {
    struct segment segment = {words[1 + 2 * n], words[2 + 2 * n] & 0xFF, words[2 + 2 * n] >> 8};
    if (!is_possible(segment, count)) return BAD_SEGMENT;
    header->segments[n] = segment, header->original_bytes += segment.length;
    for (int plane = 0; plane < 3; plane++) {
      header->planes_bytes += plane_size(segment, plane);
      header->frames += frames_in(plane_size(segment, plane), frame_bytes);
    }
  }
  header->length = header->segments_end + 4 * header->frames;
  return header->original_bytes > BLOCK_BYTES ? BAD_SEGMENT_SUM : SUCCESS;
}

static bool lacks_base(const struct header *header, const struct block *blocks, size_t number) {
  if (blocks[number].base) return false;
  if (is_difference(header->segments[0])) return true;
  return header->segments[0].transform == RESIDUAL &&
         (!number || 2 * blocks[number - 1].length != blocks[number].length);
}

// Returns the size of the coded frame, 0 if it is better left as it is, or -1 if the library fails.
static int64_t compress(const struct coder *coder, bool is_untyped, const u8 *frame, size_t length, u8 *coded) {
  size_t largest = max_coded_size(length);
  if (coder->algorithm == NONE) return 0;
  if (is_untyped) return coder->library(COMPRESS_UNTYPED, frame, length, coded, largest); // These may have repeats.
  if (length < SMALLEST_CODED_PLANE || !may_compress(frame, length)) return 0;
  if (coder->algorithm == ZSTD) return encode_zstd(frame, length, coded, largest);
  return coder->library(COMPRESS_PLANE, frame, length, coded, largest);
}

// The plane may lie in the output, at or after the cursor. No frame grows, so none is overwritten before its turn.
static enum status store_plane(const struct coder *coder, bool is_untyped, const u8 *plane, size_t size,
                               struct cursor *to) {
  bool squeezes = coder->reduces && coder->frame_bytes <= MAX_SQUEEZED_FRAME_BYTES;
  for (size_t start = 0; start < size; start += coder->frame_bytes) {
    const u8 *frame = plane + start;
    size_t length = min(coder->frame_bytes, size - start);
    size_t left_out = squeezes ? squeeze_frame(frame, length, coder->scratch) : 0;
    if (left_out) frame = coder->scratch, length = squeezed_size(length, left_out);
    int64_t coded = compress(coder, is_untyped, frame, length, after_squeezed(coder));
    if (coded < 0) return LIBRARY_FAILED;
    if (coded) frame = after_squeezed(coder), length = coded;
    if (frame != to->data) memmove(to->data, frame, length);
    *to->word++ = length | left_out << SIZE_BITS, to->data += length;
  }
  return SUCCESS;
}

// Moves a plane's stored frames, which lie from `start` to the cursor `end`, down to the frames before them.
static void close_gap(struct cursor *to, const u8 *start, struct cursor end) {
  if (start != to->data) memmove(to->data, start, end.data - start);
  *to = (struct cursor){end.word, to->data + (end.data - start)};
}

// A block that is being encoded, of which `done` bytes have been checksummed and measured.
struct progress {
  struct block *block;
  size_t number, done;
  struct measurement *measurement;
};

static void check_and_measure(struct progress *at, size_t length) {
  at->block->crc = update_crc32(at->block->crc, at->block->input + at->done, length);
  milepost_measure(at->measurement, at->number, at->block->input, at->done, at->done + length);
  at->done += length;
}

static void check_and_measure_tiles(struct progress *at, size_t length) {
  for (size_t start = 0; start < length; start += TILE_BYTES) check_and_measure(at, min(TILE_BYTES, length - start));
}

// The planes are made in the scratch memory, this far apart. The bitmap's padding can mark 31 elements too many.
enum { SPARE_BYTES = 64 };

static struct planes difference_planes(const struct coder *coder, struct segment segment) {
  u8 *low = after_coded(coder), *rest = low + plane_size(segment, 0);
  return (struct planes){low, rest, rest + plane_size(segment, 1) + SPARE_BYTES};
}

static enum status encode_difference(const struct coder *coder, struct segment segment, struct progress *at,
                                     struct cursor *to) {
  size_t width = width_of(segment), count = segment.length / width, tile = TILE_BYTES / width, changed = 0;
  struct planes planes = difference_planes(coder, segment);
  for (size_t first = 0; first < count; first += tile) {
    struct planes next = {planes.low, planes.rest + changed, planes.exponent + changed};
    check_and_measure(at, width * min(tile, count - first));
    changed += split_differences(segment, at->block->input, at->block->base, next, first, min(tile, count - first));
  }
  memset(planes.rest + changed, 0, count - changed), memset(planes.exponent + changed, 0, count - changed);
  TRY(store_plane(coder, false, planes.low, plane_size(segment, 0), to));
  TRY(store_plane(coder, false, planes.rest, count, to));
  return store_plane(coder, false, planes.exponent, count, to);
}

static enum status encode_segment(const struct coder *coder, struct segment segment, struct progress *at,
                                  struct cursor *to) {
  const u8 *original = at->block->input + at->done, *base = at->block->base;
  if (!base && at->number) base = at->block[-1].input;
  if (is_difference(segment)) return encode_difference(coder, segment, at, to);
  if (segment.transform == BYTES) {
    check_and_measure_tiles(at, segment.length);
    return store_plane(coder, true, original, segment.length, to);
  }
  // The planes go straight into the output, so that frames which stay uncoded need no further copy. The two upper ones
  // are made and coded a frame at a time, while that is in the second-level cache.
  size_t width = width_of(segment), count = segment.length / width, low_size = plane_size(segment, 0);
  size_t step = coder->frame_bytes, tile = TILE_BYTES / width;
  u8 *low = to->data;
  struct cursor rest = {to->word + frames_in(low_size, step), low + low_size};
  struct cursor exponent = {rest.word + frames_in(count, step), rest.data + count};
  if (segment.columns) fit_profile(segment, original, low, coder->scratch);
  for (size_t first = 0; first < count; first += step) {
    size_t length = min(step, count - first);
    for (size_t done = 0; done < length; done += tile) {
      struct planes planes = {low, rest.data + done, exponent.data + done};
      check_and_measure(at, width * min(tile, length - done));
      split_planes(segment, original, base, planes, first + done, min(tile, length - done));
    }
    TRY(store_plane(coder, false, rest.data, length, &rest));
    TRY(store_plane(coder, false, exponent.data, length, &exponent));
  }
  TRY(store_plane(coder, false, low, low_size, to));
  close_gap(to, low + low_size, rest);
  close_gap(to, low + low_size + count, exponent);
  return SUCCESS;
}

enum status encode_block(const struct coder *coder, struct block *blocks, size_t number, const u32 **headers,
                         struct measurement *measurement, u8 *out) {
  struct block *block = blocks + number;
  struct header header;
  struct progress at = {block, number, 0, measurement};
  block->crc = 0;
  if ((*headers)[2] == UNCHANGED) {
    check_and_measure_tiles(&at, block->length = (*headers)[1]);
    block->stored_length = block->stored_crc = 0, *headers += 3;
    return SUCCESS;
  }
  TRY(parse_segments(*headers, SIZE_MAX, coder->frame_bytes, &header));
  block->length = header.original_bytes;
  if (lacks_base(&header, blocks, number)) return BAD_BASE;
  if (header.length + header.planes_bytes > coder->room - (out - coder->out)) return NO_ROOM;
  memcpy(out, *headers, header.segments_end);
  *headers += header.segments_end / 4;
  struct cursor to = {(u32 *)(out + header.segments_end), out + header.length};
  for (size_t n = 0; n < header.count; n++) TRY(encode_segment(coder, header.segments[n], &at, &to));
  block->stored_length = to.data - out, block->stored_crc = update_crc32(0, out, to.data - out);
  return SUCCESS;
}

EXPORT int milepost_encode(const struct coder *coder, struct block *blocks, size_t count, const u32 *headers) {
  u8 *out = coder->out;
  struct measurement measurement = coder->measurement;
  for (size_t number = 0; number < count; out += blocks[number++].stored_length)
    TRY(encode_block(coder, blocks, number, &headers, &measurement, out));
  return SUCCESS;
}

INLINE size_t stored_size(const struct coder *coder, uint32_t word) {
  return coder->frame_bytes <= MAX_SQUEEZED_FRAME_BYTES ? word & ((1 << SIZE_BITS) - 1) : word;
}

static enum status load_frame(const struct coder *coder, struct cursor *from, u8 *frame, size_t length) {
  size_t size = stored_size(coder, *from->word), left_out = (*from->word - size) >> SIZE_BITS;
  if (left_out > length / CELL_BYTES) return BAD_FRAME_SIZE;
  size_t plain_size = squeezed_size(length, left_out);
  if (!size || size > plain_size || plain_size > length) return BAD_FRAME_SIZE;
  const u8 *stored = from->data;
  u8 *plain = left_out ? coder->scratch : frame;
  from->word++, from->data += size;
  if (size == plain_size) {
    memcpy(plain, stored, size);
  } else if (!(coder->algorithm == ZSTD && decode_zstd(stored, size, plain, plain_size)) &&
             !(coder->algorithm == DEFLATE && decode_deflate(stored, size, plain, plain_size))) {
    if (coder->library(DECOMPRESS, stored, size, plain, plain_size) < 0) return LIBRARY_FAILED;
  }
  return !left_out || expand_frame(plain, left_out, frame, length) ? SUCCESS : BAD_BITMAP;
}

static enum status load_frames(const struct coder *coder, struct cursor *from, u8 *plane, size_t size) {
  for (size_t start = 0; start < size; start += coder->frame_bytes)
    TRY(load_frame(coder, from, plane + start, min(coder->frame_bytes, size - start)));
  return SUCCESS;
}

// Decodes a plane to `*plane`. If it was stored unchanged, `*plane` is pointed at the stored bytes instead.
static enum status load_plane(const struct coder *coder, struct cursor *from, u8 **plane, size_t size) {
  size_t step = coder->frame_bytes, unchanged = 0;
  while (unchanged * step < size && from->word[unchanged] == min(step, size - unchanged * step)) unchanged++;
  if (unchanged * step >= size) {
    *plane = from->data, from->word += unchanged, from->data += size;
    return SUCCESS;
  }
  return load_frames(coder, from, *plane, size);
}

static enum status decode_difference(const struct coder *coder, struct segment segment, struct cursor *from,
                                     u8 *original, const u8 *base, uint32_t *crc) {
  size_t width = width_of(segment), count = segment.length / width, tile = TILE_BYTES / width, changed = 0;
  struct planes planes = difference_planes(coder, segment);
  TRY(load_plane(coder, from, &planes.low, plane_size(segment, 0)));
  TRY(load_frames(coder, from, planes.rest, count));
  TRY(load_frames(coder, from, planes.exponent, count));
  for (size_t first = 0; first < count; first += tile) {
    struct planes next = {planes.low, planes.rest + changed, planes.exponent + changed};
    changed += join_differences(segment, original, base, next, first, min(tile, count - first));
    *crc = update_crc32(*crc, original + width * first, width * min(tile, count - first));
  }
  return SUCCESS;
}

static enum status decode_segment(const struct coder *coder, struct segment segment, struct cursor *from, u8 *original,
                                  const u8 *base, uint32_t *crc) {
  if (is_difference(segment)) return decode_difference(coder, segment, from, original, base, crc);
  if (segment.transform == BYTES) {
    u8 *plane = original;
    TRY(load_plane(coder, from, &plane, segment.length));
    if (plane != original) memcpy(original, plane, segment.length);
    *crc = update_crc32(*crc, original, segment.length);
    return SUCCESS;
  }
  // The two upper planes are decoded and joined a frame at a time, while that is in the second-level cache.
  size_t width = width_of(segment), count = segment.length / width;
  size_t step = min(coder->frame_bytes, count), tile = TILE_BYTES / width;
  u8 *scratch = after_squeezed(coder), *low = scratch + 2 * step;
  TRY(load_plane(coder, from, &low, plane_size(segment, 0)));
  struct cursor from_rest = *from;
  for (size_t n = frames_in(count, step); n--;) from->data += stored_size(coder, *from->word++);
  for (size_t first = 0; first < count; first += step) {
    size_t length = min(step, count - first);
    u8 *rest = scratch, *exponent = scratch + step;
    TRY(load_plane(coder, &from_rest, &rest, length));
    TRY(load_plane(coder, from, &exponent, length));
    for (size_t done = 0; done < length; done += tile) {
      struct planes planes = {low, rest + done, exponent + done};
      join_planes(segment, original, base, planes, first + done, min(tile, length - done));
      *crc = update_crc32(*crc, original + width * (first + done), width * min(tile, length - done));
    }
  }
  return SUCCESS;
}

enum status decode_block(const struct coder *coder, const struct block *blocks, size_t number, u8 *out) {
  const struct block *block = blocks + number;
  u8 *stored = (u8 *)block->input;
  struct header header;
  uint32_t crc = 0;
  if (block->length > coder->room - (out - coder->out)) return NO_ROOM;
  if (block->base && !block->stored_length) {
    crc = update_crc32(0, memcpy(out, block->base, block->length), block->length);
    return crc == block->crc ? SUCCESS : BAD_ORIGINAL_CRC;
  }
  if (update_crc32(0, stored, block->stored_length) != block->stored_crc) return BAD_STORED_CRC;
  TRY(parse_segments((const u32 *)stored, block->stored_length, coder->frame_bytes, &header));
  if (header.original_bytes != block->length || header.length > block->stored_length) return BAD_SEGMENT_SUM;
  struct cursor from = {(u32 *)(stored + header.segments_end), stored + header.length};
  size_t total = header.length;
  for (size_t n = 0; n < header.frames; n++) total += stored_size(coder, from.word[n]);
  if (total != block->stored_length) return BAD_FRAME_SUM;
  if (lacks_base(&header, blocks, number)) return BAD_BASE;
  const u8 *base = block->base || header.segments[0].transform != RESIDUAL ? block->base : out - block[-1].length;
  for (size_t n = 0; n < header.count; out += header.segments[n++].length)
    TRY(decode_segment(coder, header.segments[n], &from, out, base, &crc));
  return crc == block->crc ? SUCCESS : BAD_ORIGINAL_CRC;
}

EXPORT int milepost_decode(const struct coder *coder, const struct block *blocks, size_t count) {
  u8 *out = coder->out;
  for (size_t number = 0; number < count; out += blocks[number++].length) TRY(decode_block(coder, blocks, number, out));
  return SUCCESS;
}
