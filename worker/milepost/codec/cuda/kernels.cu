// Every address is absolute. Tensors start at any offset of a file, so memory is accessed by the byte.
typedef unsigned char u8;
typedef unsigned long long u64;

struct Segment { u8 *data; u64 count; u64 width; u8 *low; u8 *rest; u8 *exponent; };
struct Move { const u8 *from; u8 *to; u64 count; };

// One row of the grid per segment; its threads stride over the elements.
#define FOR_EACH(i, count) \
    for (unsigned i = blockIdx.y * blockDim.x + threadIdx.x; i < (count); i += gridDim.y * blockDim.x)

extern "C" __global__ void split_planes(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    const unsigned width = s.width, low = width - 2;
    FOR_EACH(i, s.count) {
        const u8 *element = s.data + i * width;
        if (width == 1) {
            s.low[i] = *element;
            continue;
        }
        for (unsigned k = 0; k < low; k++) s.low[i * low + k] = element[k];
        const unsigned top = element[low] | element[low + 1] << 8;
        s.rest[i] = top << 1 | top >> 15;
        s.exponent[i] = top >> 7;
    }
}

extern "C" __global__ void join_planes(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    const unsigned width = s.width, low = width - 2;
    FOR_EACH(i, s.count) {
        u8 *element = s.data + i * width;
        if (width == 1) {
            *element = s.low[i];
            continue;
        }
        for (unsigned k = 0; k < low; k++) element[k] = s.low[i * low + k];
        const unsigned rest = s.rest[i], top = s.exponent[i] << 7 | rest >> 1 | rest << 15;
        element[low] = top;
        element[low + 1] = top >> 8;
    }
}

extern "C" __global__ void move_frames(const Move *moves) {
    const Move m = moves[blockIdx.x];
    FOR_EACH(i, m.count) m.to[i] = m.from[i];
}
