/* The CPU's kernels. `library.py` compiles them for the processor at hand, and `ops.py` calls them.
 *
 * Activations are float32, or bfloat16 if BFLOAT16 is 1. Sums are float32. Every tensor is contiguous.
 * The vectors are the compiler's own, so the same code serves SSE, AVX2, AVX-512 and NEON.
 */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "threads.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CDIV(a, b) (((a) + (b) - 1) / (b))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef union { float value; uint32_t bits; } float_bits;

const int lanes = LANES;

#if BFLOAT16
typedef uint16_t element;
typedef uint16_t elements __attribute__((vector_size(2 * LANES), aligned(2)));

INLINE float widen(element x) { return (float_bits){.bits = (uint32_t)x << 16}.value; }

INLINE floats load(const element *x) {
    return (floats)(__builtin_convertvector(*(elements *)x, words) << 16);
}

INLINE element narrow(float x) {  /* to the nearest, and ties to even */
    uint32_t bits = (float_bits){x}.bits;
    return isnan(x) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#else
typedef float element;

INLINE float widen(element x) { return x; }
INLINE floats load(const element *x) { return *(floats *)x; }
INLINE element narrow(float x) { return x; }
#endif

/* e^x as 2^n e^r, with a Taylor series for the small r. Unlike libm's expf, it is vectorized. */
INLINE float exponential(float x) {
    /* Limited to 87 either way. Comparing floats would leave a branch. */
    x = copysignf((float_bits){.bits = MIN((float_bits){fabsf(x)}.bits, (float_bits){87.0f}.bits)}.value, x);
    float_bits shifted = {x * (float)M_LOG2E + 0x1.8p23f};  /* n is now in the low bits */
    float n = shifted.value - 0x1.8p23f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    series = 1 + r * (1 + r * (1 / 2.0f + r * (1 / 6.0f + r * series)));
    return series * (float_bits){.bits = (shifted.bits + 127) << 23}.value;
}

INLINE float sum_lanes(floats x) {
    typedef float four __attribute__((vector_size(16)));
    union { floats whole; four parts[LANES / 4]; } split = {x};
    four sum = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* ---- Matrix products ----
 *
 * Weights are bfloat16, in panels of [depth / 2, PANEL, 2]: a word holds one column's weights for two
 * inputs. A panel is read from start to end, while the sums of a tile of rows stay in registers.
 */

#if defined(__AVX512F__) || defined(__aarch64__)  /* 32 registers */
#define VECTORS 4
#else
#define VECTORS 2
#endif
#define TILE_ROWS 6
#define PANEL (VECTORS * LANES)
#define BLOCK_ROWS (16 * TILE_ROWS)  /* These stay in the cache while the panels pass. */
#define PREFETCH_BYTES 4096

const int panel_columns = PANEL;

typedef float tile_row[PANEL];

enum finish { STORE, STORE_FLOAT32, ADD };

/* `add_pair` adds the products of two inputs to a tile's sums. */
#if BFLOAT16 && defined(__AVX512BF16__)
#include <immintrin.h>

INLINE void add_pair(floats sums[][VECTORS], const element *x, int64_t depth, int rows, const words *pairs) {
    UNROLLED for (int row = 0; row < rows; row++) {
        int32_t pair;
        memcpy(&pair, x + row * depth, sizeof pair);
        __m512bh inputs = (__m512bh)_mm512_set1_epi32(pair);
        UNROLLED for (int at = 0; at < VECTORS; at++)
            sums[row][at] = _mm512_dpbf16_ps(sums[row][at], (__m512bh)pairs[at], inputs);
    }
}
#else
INLINE void add_pair(floats sums[][VECTORS], const element *x, int64_t depth, int rows, const words *pairs) {
    UNROLLED for (int half = 0; half < 2; half++)
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int at = 0; at < VECTORS; at++) {
                words weights = half ? pairs[at] & 0xFFFF0000 : pairs[at] << 16;
                sums[row][at] += widen(x[row * depth + half]) * (floats)weights;
            }
}
#endif

/* `rows` must be a constant, so that the loops over it unroll. */
INLINE void multiply_tile(const element *x, const words *panel, tile_row *tile, int64_t depth, int rows) {
    floats sums[TILE_ROWS][VECTORS] = {0};
    for (int64_t input = 0; input < depth; input += 2, panel += VECTORS) {
        UNROLLED for (size_t line = 0; line < VECTORS * sizeof(words); line += 64)
            __builtin_prefetch((char *)panel + PREFETCH_BYTES + line);
        add_pair(sums, x + input, depth, rows, panel);
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int at = 0; at < VECTORS; at++) *(floats *)&tile[row][at * LANES] = sums[row][at];
}

/* Kept apart from its caller, so that the loops have all registers. */
__attribute__((noinline))
static void multiply_rows(const element *x, const words *panel, tile_row *tile, int64_t depth, int rows) {
    UNROLLED for (int constant = 1; constant <= TILE_ROWS; constant++)
        if (rows == constant) multiply_tile(x, panel, tile, depth, constant);
}

/* `at` counts the products that come before these, in all rows. */
static void store_row(float *restrict sums, int count, const element *bias, void *out, int64_t at,
                      enum finish finish) {
    element *target = (element *)out + at;
    if (bias)
        for (int i = 0; i < count; i++) sums[i] += widen(bias[i]);
    switch (finish) {
    case STORE_FLOAT32:
        for (int i = 0; i < count; i++) ((float *)out)[at + i] = sums[i];
        break;
    case STORE:
        for (int i = 0; i < count; i++) target[i] = narrow(sums[i]);
        break;
    case ADD:
        for (int i = 0; i < count; i++) target[i] = narrow(widen(target[i]) + sums[i]);
    }
}

struct matmul {
    const element *x;
    const words *panels;
    const element *bias;
    void *out;
    int64_t rows, columns, depth, finish;
};

/* An item is one panel, for one block of rows. */
static void multiply_panel(const void *arguments, int64_t item) {
    struct matmul a = *(const struct matmul *)arguments;
    int64_t across = CDIV(a.columns, PANEL);
    int64_t block = item / across * BLOCK_ROWS, column = item % across * PANEL;
    const words *panel = a.panels + column / LANES * a.depth / 2;
    for (int64_t row = block; row < MIN(block + BLOCK_ROWS, a.rows); row += TILE_ROWS) {
        tile_row tile[TILE_ROWS];
        int count = MIN(a.rows - row, TILE_ROWS);
        multiply_rows(a.x + row * a.depth, panel, tile, a.depth, count);
        for (int i = 0; i < count; i++)
            store_row(tile[i], MIN(a.columns - column, PANEL), a.bias ? a.bias + column : NULL, a.out,
                      (row + i) * a.columns + column, a.finish);
    }
}

void matmul(const element *x, const words *panels, const element *bias, void *out,
            int64_t rows, int64_t columns, int64_t depth, int64_t finish, int64_t threads) {
    struct matmul arguments = {x, panels, bias, out, rows, columns, depth, finish};
    parallel_for(multiply_panel, &arguments, CDIV(rows, BLOCK_ROWS) * CDIV(columns, PANEL), 1, threads);
}

/* ---- Activation, norm and RoPE ---- */

#define ROW_GRAIN 8  /* Fewer rows are not worth handing to another thread. */

struct swiglu {
    const element *product;
    element *out;
    int64_t width;
};

static void swiglu_row(const void *arguments, int64_t row) {
    struct swiglu a = *(const struct swiglu *)arguments;
    element *restrict out = a.out;
    for (int64_t at = row * a.width; at < (row + 1) * a.width; at++) {
        float gate = widen(a.product[2 * at]), up = widen(a.product[2 * at + 1]);
        out[at] = narrow(gate / (1 + exponential(-gate)) * up);
    }
}

/* Gate and up alternate in `product`. */
void swiglu(const element *product, element *out, int64_t rows, int64_t width, int64_t threads) {
    parallel_for(swiglu_row, &(struct swiglu){product, out, width}, rows, ROW_GRAIN, threads);
}

static void normalize(const element *x, const element *weight, element *out, int64_t width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += widen(x[i]) * widen(x[i]);
    float scale = 1 / sqrtf(squares / width + eps);
    for (int64_t i = 0; i < width; i++) out[i] = narrow(widen(x[i]) * scale * widen(weight[i]));
}

struct rms_norm {
    const element *x, *weight;
    element *out;
    int64_t width;
    float eps;
};

static void normalize_row(const void *arguments, int64_t row) {
    struct rms_norm a = *(const struct rms_norm *)arguments;
    normalize(a.x + row * a.width, a.weight, a.out + row * a.width, a.width, a.eps);
}

void rms_norm(const element *x, const element *weight, element *out,
              int64_t rows, int64_t width, float eps, int64_t threads) {
    parallel_for(normalize_row, &(struct rms_norm){x, weight, out, width, eps}, rows, ROW_GRAIN, threads);
}

/* `angles` has `half` cosines, and then the sines. */
static void rotate(element *restrict head, const float *angles, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float first = widen(head[i]), second = widen(head[half + i]);
        head[i] = narrow(first * angles[i] - second * angles[half + i]);
        head[half + i] = narrow(second * angles[i] + first * angles[half + i]);
    }
}

/* One layer's cache, and the place of each of the step's rows in it. See `layout.py`. */
struct paged {
    element *keys, *values;
    const int32_t *block_table, *slots, *positions;
    int64_t table_width, kv_heads, page, size;
};

INLINE int64_t offset_of(const struct paged *cache, int64_t row, int64_t kv_head, int64_t position) {
    int64_t block = cache->block_table[cache->slots[row] * cache->table_width + position / cache->page];
    return ((block * cache->kv_heads + kv_head) * cache->page + position % cache->page) * cache->size;
}

/* Attention multiplies masked values by zero, so an overflow in the cache would outlive its request. */
static void store_finite(const element *head, element *restrict target, int64_t size) {
    for (int64_t i = 0; i < size; i++) target[i] = isfinite(widen(head[i])) ? head[i] : 0;
}

struct rope {
    element *qkv;
    const struct paged *cache;
    const float *angles;
    const element *query_norm, *key_norm;
    int64_t heads;
    float eps;
};

static void rope_and_store_row(const void *arguments, int64_t row) {
    struct rope a = *(const struct rope *)arguments;
    if (a.cache->slots[row] < 0) return;
    int64_t kv_heads = a.cache->kv_heads, size = a.cache->size, position = a.cache->positions[row];
    element *queries = a.qkv + row * (a.heads + 2 * kv_heads) * size, *keys = queries + a.heads * size;
    for (int64_t index = 0; index < a.heads + kv_heads; index++) {
        element *head = queries + index * size;
        if (a.query_norm) normalize(head, index < a.heads ? a.query_norm : a.key_norm, head, size, a.eps);
        if (a.angles) rotate(head, a.angles + position * size, size / 2);
    }
    for (int64_t index = 0; index < kv_heads; index++) {
        int64_t at = offset_of(a.cache, row, index, position);
        store_finite(keys + index * size, a.cache->keys + at, size);
        store_finite(keys + (kv_heads + index) * size, a.cache->values + at, size);
    }
}

void rope_and_store(element *qkv, const struct paged *cache, const float *angles,
                    const element *query_norm, const element *key_norm,
                    int64_t rows, int64_t heads, float eps, int64_t threads) {
    struct rope arguments = {qkv, cache, angles, query_norm, key_norm, heads, eps};
    parallel_for(rope_and_store_row, &arguments, rows, ROW_GRAIN, threads);
}

/* ---- Attention of the rows that decode ----
 *
 * It reads the pages where they lie, and keeps a running softmax. The head size is a multiple of LANES.
 */

#define HEAD_TILE 4  /* Query heads that read their keys together. Missing ones count as zeros. */

static void attend_heads(const element *queries, const element *sinks, element *out, int64_t heads,
                         const struct paged *cache, int64_t row, int64_t kv_head, int64_t window) {
    int64_t size = cache->size, vectors = size / LANES, page = cache->page, end = cache->positions[row] + 1;
    floats query[vectors][HEAD_TILE], total[vectors][HEAD_TILE];
    float shares[HEAD_TILE][page], top[HEAD_TILE], weight[HEAD_TILE] = {0}, decay[HEAD_TILE] = {0};
    memset(query, 0, sizeof query);
    memset(total, 0, sizeof total);
    for (int64_t head = 0; head < heads; head++) {
        top[head] = sinks ? widen(sinks[head]) : -INFINITY;
        weight[head] = sinks ? 1 : 0;
        for (int64_t at = 0; at < vectors; at++)
            query[at][head] = load(queries + head * size + at * LANES) / sqrtf(size);
    }
    for (int64_t start = window ? MAX(end - window, 0) : 0, count; start < end; start += count) {
        count = MIN(page - start % page, end - start);
        int64_t offset = offset_of(cache, row, kv_head, start);
        int64_t next = offset_of(cache, row, kv_head, MIN(start + count, end - 1));
        for (int64_t key = 0; key < count; key++) {
            floats products[HEAD_TILE] = {0};
            for (int64_t at = 0, i = key * size; at < vectors; at++, i += LANES) {
                __builtin_prefetch(cache->values + offset + i);
                UNROLLED for (int head = 0; head < HEAD_TILE; head++)
                    products[head] += query[at][head] * load(cache->keys + offset + i);
            }
            UNROLLED for (int head = 0; head < HEAD_TILE; head++)
                shares[head][key] = sum_lanes(products[head]);
        }
        for (int64_t head = 0; head < heads; head++) {
            float *share = shares[head], highest = top[head], sum = 0;
            for (int64_t key = 0; key < count; key++) highest = MAX(share[key], highest);
#pragma omp simd reduction(+ : sum)
            for (int64_t key = 0; key < count; key++) sum += share[key] = exponential(share[key] - highest);
            decay[head] = exponential(top[head] - highest);
            weight[head] = weight[head] * decay[head] + sum;
            top[head] = highest;
        }
        for (int64_t at = 0; at < vectors; at++) {
            floats sums[HEAD_TILE];
            UNROLLED for (int head = 0; head < HEAD_TILE; head++) sums[head] = total[at][head] * decay[head];
            for (int64_t key = 0, i = at * LANES; key < count; key++, i += size) {
                __builtin_prefetch(cache->keys + next + i);
                UNROLLED for (int head = 0; head < HEAD_TILE; head++)
                    sums[head] += shares[head][key] * load(cache->values + offset + i);
            }
            UNROLLED for (int head = 0; head < HEAD_TILE; head++) total[at][head] = sums[head];
        }
    }
    for (int64_t head = 0; head < heads; head++)
        for (int64_t i = 0; i < size; i++)
            out[head * size + i] = narrow(total[i / LANES][head][i % LANES] / weight[head]);
}

struct attention {
    const element *qkv;
    const struct paged *cache;
    const element *sinks;
    element *out;
    int64_t heads, window;
    int64_t tiles;  /* of one KV head's query heads */
};

/* An item is one tile of one row's query heads. */
static void attend_tile(const void *arguments, int64_t item) {
    struct attention a = *(const struct attention *)arguments;
    int64_t kv_heads = a.cache->kv_heads, group = a.heads / kv_heads, size = a.cache->size;
    int64_t row = item / a.tiles / kv_heads, kv_head = item / a.tiles % kv_heads;
    int64_t member = item % a.tiles * HEAD_TILE, head = kv_head * group + member;
    int64_t count = MIN(group - member, HEAD_TILE);
    const element *queries = a.qkv + (row * (a.heads + 2 * kv_heads) + head) * size;
    const element *sinks = a.sinks ? a.sinks + head : NULL;
    element *target = a.out + (row * a.heads + head) * size;
    if (a.cache->slots[row] < 0) memset(target, 0, count * size * sizeof *target);
    else attend_heads(queries, sinks, target, count, a.cache, row, kv_head, a.window);
}

void attend(const element *qkv, const struct paged *cache, const element *sinks, element *out,
            int64_t rows, int64_t heads, int64_t window, int64_t threads) {
    int64_t tiles = CDIV(heads / cache->kv_heads, HEAD_TILE);
    struct attention arguments = {qkv, cache, sinks, out, heads, window, tiles};
    parallel_for(attend_tile, &arguments, rows * cache->kv_heads * tiles, 1, threads);
}

/* ---- Sampling, with the noise of `gumbel.py` ---- */

#define NO_TOKEN (-1)

INLINE uint32_t scramble(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x21F0AAAD;
    bits = (bits ^ bits >> 15) * 0x735A2D97;
    return bits ^ bits >> 15;
}

static int32_t draw(const float *logits, int32_t vocab, float cutoff, float temperature, uint64_t seed,
                    uint32_t position) {
    uint32_t low = seed, high = seed >> 32, step = scramble(position);
    uint32_t inner = scramble(scramble(low ^ step) ^ high), outer = scramble(scramble(high + step) ^ low);
    float best = -INFINITY;
    int32_t winner = NO_TOKEN;
    for (int32_t token = 0; token < vocab; token++) {
        float score = logits[token];
        if (score < cutoff) continue;
        if (temperature > 0) {
            uint32_t bits = scramble(scramble(token + inner) ^ outer);
            score /= temperature;
            /* The noise is at most -log(uniform). So nearly all tokens are out without a logarithm. */
            if (score + 0.7f * (__builtin_clz(bits | 1) + 2) <= best) continue;
            score -= logf(-log1pf(-MIN((bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
        }
        if (score <= best) continue;
        if (!isfinite(score)) return NO_TOKEN;  /* NaN has failed every comparison above. */
        best = score, winner = token;
    }
    return winner;
}

struct sample {
    const float *logits;
    const int32_t *slots, *positions;
    const float *temperatures;
    const uint64_t *seeds;
    const float *cutoffs;
    int32_t *out;
    int64_t vocab;
};

static void sample_row(const void *arguments, int64_t row) {
    struct sample a = *(const struct sample *)arguments;
    if (a.slots[row] >= 0)
        a.out[row] = draw(a.logits + row * a.vocab, a.vocab, a.cutoffs ? a.cutoffs[row] : -1e38f,
                          a.temperatures[a.slots[row]], a.seeds[a.slots[row]], a.positions[row]);
}

void sample(const float *logits, const int32_t *slots, const int32_t *positions, const float *temperatures,
            const uint64_t *seeds, const float *cutoffs, int32_t *out,
            int64_t rows, int64_t vocab, int64_t threads) {
    struct sample arguments = {logits, slots, positions, temperatures, seeds, cutoffs, out, vocab};
    parallel_for(sample_row, &arguments, rows, 1, threads);
}
