// Attention for one new token of each row, over the pages of its cached keys.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kv_cache.h"

// Keys and values that lie together in the cache, [count, dim] each.
template <class T>
struct Run {
  const T *keys, *values;
  i64 count;
};

inline i64 padded(i64 count) { return (count + LANES - 1) / LANES * LANES; }

// Scores of the run's keys, filled up to whole vectors with minus infinity. A COLD run may still
// be in main memory, so its values and the next run's keys are fetched meanwhile.
template <bool COLD, class T>
void score(const T* query, Run<T> run, const T* next_keys, i64 dim, float scale, float* scores) {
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
          __builtin_prefetch(next_keys + at);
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

// Add the run's weighted values to `result`, VECS vectors at a time so that those proceed in parallel.
template <int VECS, class T>
void mix(const float* weights, Run<T> run, i64 dim, float* result) {
  for (i64 d = 0; d < dim; d += VECS * LANES) {
    Vec mixed[VECS];
#pragma GCC unroll 8
    for (int v = 0; v < VECS; v++) mixed[v] = load(result + d + v * LANES);
    for (i64 i = 0; i < run.count; i++)
#pragma GCC unroll 8
      for (int v = 0; v < VECS; v++)
        mixed[v] += weights[i] * load(run.values + i * dim + d + v * LANES);
#pragma GCC unroll 8
    for (int v = 0; v < VECS; v++) store(result + d + v * LANES, mixed[v]);
  }
}

// The `group` heads of one row that share a key head. They take turns at a page while it is in the
// nearest cache.
template <class T>
void attend(const T* query, i64 q_head, const std::vector<Run<T>>& runs, const float* sinks,
            T* output, i64 group, i64 dim, float scale) {
  static thread_local std::vector<float> storage;
  i64 size = LANES;  // The last vector of a head's scores holds its sink.
  for (const Run<T>& run : runs) size += padded(run.count);
  storage.resize(group * (size + dim + 1));
  float *scores = storage.data(), *mixed = scores + group * size, *totals = mixed + group * dim;
  for (i64 i = 0, place = 0; i < (i64)runs.size(); place += padded(runs[i++].count)) {
    const T* next = runs[std::min<i64>(i + 1, runs.size() - 1)].keys;
    score<true>(query, runs[i], next, dim, scale, scores + place);
    for (i64 head = 1; head < group; head++)
      score<false>(query + head * q_head, runs[i], next, dim, scale, scores + head * size + place);
  }
  for (i64 head = 0; head < group; head++) {
    float sink = sinks ? sinks[head] : -INFINITY;
    store(scores + (head + 1) * size - LANES, LANE == 0 ? Vec{} + sink : -INFINITY);
    totals[head] = exponentiate(scores + head * size, size);
  }
  std::fill_n(mixed, group * dim, 0.0f);
  auto add = dim % (8 * LANES) == 0 ? mix<8, T> : dim % (4 * LANES) == 0 ? mix<4, T> : mix<1, T>;
  for (i64 i = 0, place = 0; i < (i64)runs.size(); place += padded(runs[i++].count))
    for (i64 head = 0; head < group; head++)
      add(scores + head * size + place, runs[i], dim, mixed + head * dim);
  for (i64 i = 0; i < group * dim; i += LANES) store(output + i, load(mixed + i) / totals[i / dim]);
}

// Query, key and value each come with the strides of a head and of a row. A row of `tables` lists
// that row's pages. A row at position -1 is padding, and a window of 0 is none.
template <class T>
void step_attention(const T* query, i64 q_head, i64 q_row, const T* key, i64 k_head, i64 k_row,
                    const T* value, i64 v_head, i64 v_row, const Cache<T>* cache,
                    const i64* tables, i64 table_width, i64 page, const i64* positions,
                    const float* sinks, T* output, i64 rows, i64 heads, i64 key_heads, i64 dim,
                    i64 window, double scale) {
  i64 group = heads / key_heads;
#pragma omp parallel for schedule(dynamic)
  for (i64 task = 0; task < rows * key_heads; task++) {
    i64 key_head = task / rows, row = task % rows, head = key_head * group;
    i64 position = positions[row];
    T* result = output + (row * heads + head) * dim;
    if (position < 0) {
      std::fill_n(result, group * dim, T{});
      continue;
    }
    auto place = [&](i64 at) {
      return (key_head * cache->slots + tables[row * table_width + at / page] * page + at % page) * dim;
    };
    std::copy_n(key + key_head * k_head + row * k_row, dim, cache->keys + place(position));
    std::copy_n(value + key_head * v_head + row * v_row, dim, cache->values + place(position));

    static thread_local std::vector<Run<T>> runs;
    runs.clear();
    for (i64 at = window ? std::max<i64>(0, position + 1 - window) : 0; at <= position;) {
      i64 count = std::min(page - at % page, position + 1 - at);
      runs.push_back({cache->keys + place(at), cache->values + place(at), count});
      at += count;
    }
    attend(query + head * q_head + row * q_row, q_head, runs, sinks ? sinks + head : nullptr,
           result, group, dim, scale);
  }
}

EXPORT(step_attention)
