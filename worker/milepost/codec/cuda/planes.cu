// Kernels that split elements into planes and join them. The files in reference/ explain the steps.
// Every address is absolute. Tensors start at any offset of a file, so each kernel can also work byte by byte.
// A trainer that shares the GPU loses the time that a save takes, so aligned input is split four elements at once.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned long long u64;

// A predicted segment has columns, and a residual or a difference has a base.
struct Segment { u8 *data; u64 count; u64 width; u8 *low; u8 *rest; u8 *exponent; u64 columns; const u8 *base; };

// Every kernel runs in blocks of 256 threads.
#define KERNEL extern "C" __global__ void
// One row of the grid per segment; its threads stride over the elements.
#define FOR_EACH(i, count) \
    for (unsigned i = blockIdx.y * blockDim.x + threadIdx.x; i < (count); i += gridDim.y * blockDim.x)

const unsigned RESIDUAL_BIAS = 0x18000, ERROR_CENTRE = 0x800, SAMPLED_COLUMNS = 128, SAMPLED_ROWS = 64;
const unsigned PROFILE_MASK = 0xFFF0;

__device__ unsigned half_at(const u8 *address) { return address[0] | address[1] << 8; }
__device__ unsigned word_at(const u8 *address) { return half_at(address) | half_at(address + 2) << 16; }
__device__ u16 *row_profile(const Segment &s) { return (u16 *)s.low + s.count; }
__device__ u16 *column_profile(const Segment &s) { return row_profile(s) + (unsigned)s.count / (unsigned)s.columns; }

// Computes the rows' half of a prediction's profile, with one warp for each row.
KERNEL fit_rows(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    const unsigned columns = s.columns;
    FOR_EACH(i, (unsigned)s.count / columns * 32) {
        unsigned sum = 0, count = 0;
        for (unsigned column = i % 32; column < min(columns, SAMPLED_COLUMNS); column += 32) {
            const unsigned top = half_at(s.data + 4 * (i / 32 * columns + column) + 2);
            sum += top, count += top != 0;
        }
        for (unsigned k = 16; k; k /= 2) sum += __shfl_xor_sync(~0u, sum, k), count += __shfl_xor_sync(~0u, count, k);
        if (i % 32 == 0) row_profile(s)[i / 32] = (sum / max(count, 1u) & PROFILE_MASK) - ERROR_CENTRE;
    }
}

KERNEL fit_columns(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    const unsigned columns = s.columns, rows = (unsigned)s.count / columns;
    const u16 *of_rows = row_profile(s);
    FOR_EACH(column, columns) {
        int sum = 0, count = 0;
#pragma unroll 8
        for (unsigned row = 0; row < rows; row += 1 + rows / (SAMPLED_ROWS + 1)) {
            const int top = half_at(s.data + 4 * (row * columns + column) + 2), mean = (u16)(of_rows[row] + ERROR_CENTRE);
            sum += top && mean ? top - mean : 0, count += top && mean;
        }
        column_profile(s)[column] = sum / max(count, 1) & PROFILE_MASK;
    }
}

__device__ u16 predicted(const Segment &s, unsigned i) {
    const unsigned columns = s.columns;
    return row_profile(s)[i / columns] + column_profile(s)[i % columns];
}

__device__ u16 swap_with_zero(u16 top, u16 prediction) { return top == 0 || top == prediction ? top ^ prediction : top; }

__device__ unsigned with_error(unsigned word, u16 prediction) {
    const u16 error = swap_with_zero(word >> 16, prediction) - prediction;
    return (unsigned)(u16)(error << 3 | error >> 13) << 16 | (word & 0xffff);
}

// Splits four elements into their rest and exponent bytes. `a` and `b` each hold the top halves of two elements.
__device__ void split_four(unsigned a, unsigned b, unsigned *rest, unsigned *exponent) {
    a = (a << 1 & 0xfffefffe) | (a >> 15 & 0x10001);
    b = (b << 1 & 0xfffefffe) | (b >> 15 & 0x10001);
    *rest = __byte_perm(a, b, 0x6420);
    *exponent = __byte_perm(a, b, 0x7531);
}

// Elements 4i to 4i + 3 of a segment of fp32, less their base or their prediction.
__device__ uint4 reduced_four(const Segment &s, unsigned i) {
    uint4 v = ((const uint4 *)s.data)[i];
    if (s.base) {
        const uint2 base = ((const uint2 *)s.base)[i];
        v.x += RESIDUAL_BIAS - (base.x << 16), v.y += RESIDUAL_BIAS - (base.x & 0xffff0000);
        v.z += RESIDUAL_BIAS - (base.y << 16), v.w += RESIDUAL_BIAS - (base.y & 0xffff0000);
    } else if (s.columns) {
        const u16 row = row_profile(s)[4 * i / (unsigned)s.columns];
        const u16 *columns = column_profile(s) + 4 * i % (unsigned)s.columns;
        v.x = with_error(v.x, row + columns[0]), v.y = with_error(v.y, row + columns[1]);
        v.z = with_error(v.z, row + columns[2]), v.w = with_error(v.w, row + columns[3]);
    }
    return v;
}

KERNEL split_planes(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    const unsigned width = s.width, low = width - 2;
    const bool is_aligned = (u64)s.data % 16 == 0 && (u64)s.base % 8 == 0 && s.columns % 4 == 0;
    const unsigned fours = (width == 2 || width == 4) && is_aligned ? s.count / 4 : 0;
    FOR_EACH(i, fours) {
        uint2 tops;
        if (width == 2) {
            tops = ((const uint2 *)s.data)[i];
        } else {
            const uint4 v = reduced_four(s, i);
            ((uint2 *)s.low)[i] = make_uint2(__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410));
            tops = make_uint2(__byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632));
        }
        split_four(tops.x, tops.y, (unsigned *)s.rest + i, (unsigned *)s.exponent + i);
    }
    FOR_EACH(j, s.count - 4 * fours) {
        const unsigned i = 4 * fours + j;
        const u8 *element = s.data + i * width;
        if (width == 1) {
            s.low[i] = *element;
            continue;
        }
        unsigned top;
        if (width == 4) {
            unsigned word = word_at(element);
            if (s.base) word += RESIDUAL_BIAS - (half_at(s.base + 2 * i) << 16);
            if (s.columns) word = with_error(word, predicted(s, i));
            ((u16 *)s.low)[i] = word;
            top = word >> 16;
        } else {
            for (unsigned k = 0; k < low; k++) s.low[i * low + k] = element[k];
            top = half_at(element + low);
        }
        s.rest[i] = top << 1 | top >> 15;
        s.exponent[i] = top >> 7;
    }
}

KERNEL join_planes(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    const unsigned width = s.width, low = width - 2;
    FOR_EACH(i, s.count) {
        u8 *element = s.data + i * width;
        if (width == 1) {
            *element = s.low[i];
            continue;
        }
        for (unsigned k = 0; k < low; k++) element[k] = s.low[i * low + k];
        u16 top = s.exponent[i] << 7 | s.rest[i] >> 1 | s.rest[i] << 15;
        if (s.columns) {
            const u16 prediction = predicted(s, i);
            top = swap_with_zero((top >> 3 | top << 13) + prediction, prediction);
        }
        element[low] = top;
        element[low + 1] = top >> 8;
    }
}

// Turns residuals back into fp32 values. Runs after join_planes has joined both the residuals and their bases.
KERNEL add_bases(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    FOR_EACH(i, s.count) {
        u8 *element = s.data + 4 * i;
        const unsigned word = word_at(element) + (half_at(s.base + 2 * i) << 16) - RESIDUAL_BIAS;
        for (unsigned k = 0; k < 4; k++) element[k] = word >> 8 * k;
    }
}
