// Kernels that code floats as their differences from a base. reference/differences.py explains the steps.

__device__ unsigned zigzag(const u8 *original, const u8 *base, unsigned width, unsigned i) {
    if (width == 2) {
        const u16 difference = half_at(original + 2 * i) - half_at(base + 2 * i);
        return (unsigned)(u16)(difference << 1 ^ -(difference >> 15)) << 16;
    }
    const unsigned difference = word_at(original + 4 * i) - word_at(base + 4 * i);
    return difference << 1 ^ -(difference >> 31);
}

__device__ u16 *bitmap_of(const Segment &s) { return (u16 *)(s.low + (s.width - 2) * s.count); }
__device__ unsigned bitmap_word(const Segment &s, unsigned n) { return bitmap_of(s)[2 * n] | bitmap_of(s)[2 * n + 1] << 16; }

// Writes the first plane, and clears the two others.
KERNEL mark_changes(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    FOR_EACH(i, ((unsigned)s.count + 31) / 32 * 32) {
        const unsigned word = i < s.count ? zigzag(s.data, s.base, s.width, i) : 0;
        const unsigned changed = __ballot_sync(~0u, word >> 16);
        if (i % 16 == 0) bitmap_of(s)[i / 16] = changed >> i % 32;
        if (i >= s.count) continue;
        if (s.width == 4) ((u16 *)s.low)[i] = word;
        s.rest[i] = s.exponent[i] = 0;
    }
}

// Calls `use(i, is_changed, how many before i have changed)` for each element. Each warp takes consecutive words of the
// bitmap, and its thread block counts the bits before them.
template <typename Use> __device__ void for_each_element(const Segment &s, Use use) {
    __shared__ unsigned before_block, in_warp[THREADS / 32];
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, words = ((unsigned)s.count + 31) / 32;
    const unsigned each = (words + gridDim.y * THREADS / 32 - 1) / (gridDim.y * THREADS / 32);
    const unsigned of_block = min(words, blockIdx.y * THREADS / 32 * each);
    const unsigned first = min(words, of_block + warp * each), end = min(words, first + each);
    if (threadIdx.x == 0) before_block = 0;
    __syncthreads();
    unsigned before = 0, own = 0;
    for (unsigned n = threadIdx.x; n < of_block; n += THREADS) before += __popc(bitmap_word(s, n));
    for (unsigned n = first + lane; n < end; n += 32) own += __popc(bitmap_word(s, n));
    for (unsigned k = 16; k; k /= 2) before += __shfl_xor_sync(~0u, before, k), own += __shfl_xor_sync(~0u, own, k);
    if (lane == 0) atomicAdd(&before_block, before), in_warp[warp] = own;
    __syncthreads();
    before = before_block;
    for (unsigned earlier = 0; earlier < warp; earlier++) before += in_warp[earlier];
    for (unsigned n = first; n < end; n++) {
        const unsigned changed = bitmap_word(s, n), i = 32 * n + lane;
        if (i < s.count) use(i, changed >> lane & 1, before + __popc(changed & ((1u << lane) - 1)));
        before += __popc(changed);
    }
}

KERNEL gather_changes(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    for_each_element(s, [&](unsigned i, bool is_changed, unsigned place) {
        if (!is_changed) return;
        const unsigned word = zigzag(s.data, s.base, s.width, i);
        s.rest[place] = word >> 16, s.exponent[place] = word >> 24;
    });
}

KERNEL add_differences(const Segment *segments) {
    const Segment s = segments[blockIdx.x];
    for_each_element(s, [&](unsigned i, bool is_changed, unsigned place) {
        unsigned word = is_changed ? s.exponent[place] << 8 | s.rest[place] : 0;
        if (s.width == 4) word = word << 16 | ((const u16 *)s.low)[i];
        word = (s.width == 4 ? word_at(s.base + 4 * i) : half_at(s.base + 2 * i)) + (word >> 1 ^ -(word & 1));
        for (unsigned k = 0; k < s.width; k++) s.data[s.width * i + k] = word >> 8 * k;
    });
}

struct Comparison { const u8 *original; const u8 *base; u64 length; u64 width; };
const unsigned DIFFERENCE_SAMPLES = 4096;

__device__ float bits_among(unsigned count, unsigned total) { return count ? count * log2f((float)total / count) : 0; }

// Fills in a `Likeness` for each comparison. The results must be zero before.
KERNEL compare_with_bases(const Comparison *comparisons, float *results) {
    const Comparison c = comparisons[blockIdx.x];
    float *result = results + 3 * blockIdx.x;
    bool differs = false;
    FOR_EACH(i, c.length) differs |= c.original[i] != c.base[i];
    if (differs) result[0] = 1;
    if (blockIdx.y || !c.width) return;
    __shared__ unsigned counts[4][256], changed;
    __shared__ float bits[4];
    for (unsigned k = 0; k < 4; k++) counts[k][threadIdx.x] = 0, bits[k] = 0;
    changed = 0;
    __syncthreads();
    const unsigned elements = c.length / c.width, stride = elements / DIFFERENCE_SAMPLES | 1;
    const unsigned sampled = (elements + stride - 1) / stride;
    for (unsigned i = threadIdx.x * stride; i < elements; i += THREADS * stride) {
        const unsigned top = half_at(c.original + c.width * (i + 1) - 2);
        const unsigned difference = zigzag(c.original, c.base, c.width, i) >> 16;
        atomicAdd(&counts[0][(u8)(top << 1 | top >> 15)], 1), atomicAdd(&counts[1][(u8)(top >> 7)], 1);
        if (!difference) continue;
        atomicAdd(&changed, 1), atomicAdd(&counts[2][(u8)difference], 1), atomicAdd(&counts[3][difference >> 8], 1);
    }
    __syncthreads();
    for (unsigned k = 0; k < 4; k++) atomicAdd(&bits[k], bits_among(counts[k][threadIdx.x], k < 2 ? sampled : changed));
    __syncthreads();
    if (threadIdx.x) return;
    for (unsigned k = 0; k < 4; k++) if (bits[k] > 0) bits[k] = fmaxf(bits[k], k < 2 ? sampled : changed);
    result[1] = (bits[0] + bits[1]) / sampled;
    result[2] = (bits_among(changed, sampled) + bits_among(sampled - changed, sampled) + bits[2] + bits[3]) / sampled;
}
