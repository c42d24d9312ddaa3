// Attention for one new token of each row, over its prompt's cached keys and its own.
#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

// Keys and values that lie together in the cache, [count, dim] each.
template <class T>
struct Run {
  const T *keys, *values;
  i64 count;
};

inline i64 padded(i64 count) { return (count + LANES - 1) / LANES * LANES; }

// Scores of the run's keys, filled up to whole vectors with minus infinity. A COLD run is still
// in main memory, so what comes next is fetched meanwhile.
template <bool COLD, class T>
void score(const T* query, Run<T> run, i64 dim, float scale, float* scores) {
  for (i64 first = 0; first < run.count; first += LANES) {
    int last = std::min<i64>(LANES, run.count - first) - 1;
    Vec products[LANES] = {};
    for (i64 d = 0; d < dim; d += LANES) {
      Vec part = load(query + d);
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) {
        i64 at = (first + std::min(i, last)) * dim + d;
        products[i] += part * load(run.keys + at);
        if (COLD) {
          __builtin_prefetch(run.keys + at + LANES * dim);
          __builtin_prefetch(run.values + at, 0, 2);
        }
      }
    }
    store(scores + first, LANE <= last ? sums(products) * scale : -INFINITY);
  }
}

// Replace scores by softmax's numerators, and return its denominator.
inline float exponentiate(float* scores, i64 size) {
  Vec most = load(scores), total = {};
  for (i64 i = 0; i < size; i += LANES) most = load(scores + i) > most ? load(scores + i) : most;
  float shift = largest(most);
  for (i64 i = 0; i < size; i += LANES) {
    Vec weight = exp(load(scores + i) - shift);
    store(scores + i, weight);
    total += weight;
  }
  return sum(total);
}

// VECS vectors of the output at a time, whose sums proceed in parallel.
template <int VECS, class T>
void mix(const float* weights, const Run<T> (&runs)[2], i64 dim, float total, T* output) {
  for (i64 d = 0; d < dim; d += VECS * LANES) {
    Vec mixed[VECS] = {};
    const float* weight = weights;
    for (const Run<T>& run : runs) {
      for (i64 i = 0; i < run.count; i++)
#pragma GCC unroll 4
        for (int v = 0; v < VECS; v++)
          mixed[v] += weight[i] * load(run.values + i * dim + d + v * LANES);
      weight += padded(run.count);
    }
    for (int v = 0; v < VECS; v++) store(output + d + v * LANES, mixed[v] / total);
  }
}

// The caches are [prompts or rows, key_heads, capacity, dim]. Query, key and value each come with
// the strides of a head and of a row. A window of 0 is none.
template <class T>
void step_attention(const T* query, i64 q_head, i64 q_row, const T* key, i64 k_head, i64 k_row,
                    const T* value, i64 v_head, i64 v_row, const T* prompt_keys,
                    const T* prompt_values, T* row_keys, T* row_values,
                    const i64* positions, const i64* offsets, const i64* cells, T* output,
                    i64 rows, i64 heads, i64 key_heads, i64 dim, i64 prompt_capacity,
                    i64 row_capacity, i64 grid_width, i64 window, double scale) {
#pragma omp parallel for schedule(static)
  for (i64 task = 0; task < rows * key_heads; task++) {
    i64 key_head = task / rows, row = task % rows, offset = offsets[row];
    i64 own = (row * key_heads + key_head) * row_capacity * dim;
    std::copy_n(key + key_head * k_head + row * k_row, dim, row_keys + own + offset * dim);
    std::copy_n(value + key_head * v_head + row * v_row, dim, row_values + own + offset * dim);

    i64 prompt_length = positions[row] - offset;
    i64 unseen = window ? std::max<i64>(0, positions[row] + 1 - window) : 0;
    i64 prompt_unseen = std::min(unseen, prompt_length), own_unseen = unseen - prompt_unseen;
    i64 shared = (cells[row] / grid_width * key_heads + key_head) * prompt_capacity * dim;
    shared += prompt_unseen * dim, own += own_unseen * dim;
    Run<T> runs[2] = {{prompt_keys + shared, prompt_values + shared, prompt_length - prompt_unseen},
                      {row_keys + own, row_values + own, offset + 1 - own_unseen}};

    static thread_local std::vector<float> scores;
    scores.resize(padded(runs[0].count) + padded(runs[1].count));
    i64 group = heads / key_heads;
    for (i64 head = key_head * group; head < (key_head + 1) * group; head++) {
      const T* asking = query + head * q_head + row * q_row;
      auto score_own = head == key_head * group ? score<true, T> : score<false, T>;
      score<false>(asking, runs[0], dim, scale, scores.data());
      score_own(asking, runs[1], dim, scale, scores.data() + padded(runs[0].count));
      float total = exponentiate(scores.data(), scores.size());
      auto variant = dim % (4 * LANES) == 0 ? mix<4, T> : mix<1, T>;
      variant(scores.data(), runs, dim, total, output + (row * heads + head) * dim);
    }
  }
}

EXPORT(step_attention)
