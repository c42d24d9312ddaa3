// Attention over the pages of the KV cache, for a decoding step and for a prefill.
//
// Both take every sum in the same order, which depends only on the keys' positions. So a token's
// result has the same bits in either, whatever else is in the pass.
#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

namespace paged {

constexpr i64 BLOCK = 24;        // In a prefill, this many queries read each page together.
constexpr int TILE = LANES / 4;  // The registers hold the sums of this many.

// One layer's keys and values, which are [key_heads, slots, dim].
template <class T>
struct Cache {
  T *keys, *values;
  i64 slots;
};

// What one key head has cached for one sequence. A window of 0 is none.
template <class T>
struct Sequence {
  const Cache<T>& cache;
  const i64* table;
  i64 key_head, page, dim, window;

  i64 place(i64 position) const {
    return (key_head * cache.slots + table[position / page] * page + position % page) * dim;
  }
  i64 first_visible(i64 position) const {
    return window ? std::max<i64>(0, position + 1 - window) : 0;
  }
};

template <class T>
struct Query {
  const T* vector;
  T* output;
  i64 position;
  float sink;
};

inline i64 padded(i64 count) { return (count + LANES - 1) / LANES * LANES; }

// The products of QUERIES queries with a page's `count` keys, in rows that are `size` apart. A COLD
// page may still be in main memory, so its values and the next keys are fetched meanwhile.
template <int QUERIES, bool COLD, class T>
void score(const float* queries, const T* keys, i64 count, i64 dim, float scale, float* scores,
           i64 size, const T* values, const T* next_keys) {
  constexpr int KEYS = LANES / QUERIES;
  for (i64 first = 0; first < count; first += KEYS) {
    int last = std::min<i64>(KEYS, count - first) - 1;
    Vec products[LANES] = {};
    for (i64 d = 0; d < dim; d += LANES)
#pragma GCC unroll 16
      for (int i = 0; i < KEYS; i++) {
        i64 at = (first + std::min(i, last)) * dim + d;
        Vec key = load(keys + at);
#pragma GCC unroll 4
        for (int q = 0; q < QUERIES; q++) products[q * KEYS + i] += load(queries + q * dim + d) * key;
        if (COLD) {
          __builtin_prefetch(next_keys + at);
          __builtin_prefetch(values + at, 0, 2);
        }
      }
    Vec found = sums(products) * scale;
#pragma GCC unroll 4
    for (int q = 0; q < QUERIES; q++)
      std::memcpy(scores + q * size + first, (float*)&found + q * KEYS, KEYS * sizeof(float));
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

// Add a page's weighted values to the results. QUERIES x VECS sums proceed in parallel.
template <int QUERIES, int VECS, class T>
void mix(const float* weights, i64 size, const T* values, i64 count, i64 dim, float* results) {
  for (i64 d = 0; d < dim; d += VECS * LANES) {
    Vec mixed[QUERIES * VECS];
    auto place = [=](int i) { return results + i / VECS * dim + d + i % VECS * LANES; };
#pragma GCC unroll 16
    for (int i = 0; i < QUERIES * VECS; i++) mixed[i] = load(place(i));
    for (i64 key = 0; key < count; key++)
#pragma GCC unroll 16
      for (int i = 0; i < QUERIES * VECS; i++)
        mixed[i] += weights[i / VECS * size + key] * load(values + key * dim + d + i % VECS * LANES);
#pragma GCC unroll 16
    for (int i = 0; i < QUERIES * VECS; i++) store(place(i), mixed[i]);
  }
}

// The queries are in the order of their positions. They take turns at a page while it is in the
// nearest cache, QUERIES at a time.
template <int QUERIES, class T>
void attend(const std::vector<Query<T>>& queries, const Sequence<T>& in, float scale) {
  const i64 count = queries.size(), rows = (count + QUERIES - 1) / QUERIES * QUERIES, dim = in.dim;
  const i64 page = in.page, start = in.first_visible(queries[0].position) / page * page;
  const i64 stop = queries.back().position + 1;
  // Each page's scores begin a vector, and the last vector of a query's holds its sink.
  auto column = [&](i64 at) { return (at - start) / page * padded(page) + at % page; };
  const i64 size = padded(column(stop)) + LANES;
  static thread_local std::vector<Vec> storage;
  storage.resize(padded(rows * (size + 2 * dim + 1)) / LANES);
  float *scores = (float*)storage.data(), *vectors = scores + rows * size;
  float *mixed = vectors + rows * dim, *totals = mixed + rows * dim;
  for (i64 q = 0; q < rows; q++)
    for (i64 d = 0; d < dim; d += LANES)
      store(vectors + q * dim + d, load(queries[std::min(q, count - 1)].vector + d));

  for (i64 at = start; at < stop; at += page) {
    i64 length = std::min(page, stop - at), place = in.place(at), offset = column(at);
    const T* next = in.cache.keys + (at + page < stop ? in.place(at + page) : place);
    for (i64 q = 0; q < rows; q += QUERIES)
      (q ? score<QUERIES, false, T> : score<QUERIES, true, T>)(
          vectors + q * dim, in.cache.keys + place, length, dim, scale, scores + q * size + offset,
          size, in.cache.values + place, next);
    for (i64 q = 0; q < rows && length < padded(length); q++)
      std::fill(scores + q * size + offset + length, scores + q * size + offset + padded(length), -INFINITY);
  }
  for (i64 q = 0; q < rows; q++) {
    const Query<T>& query = queries[std::min(q, count - 1)];
    float* row = scores + q * size;
    std::fill(row, row + column(in.first_visible(query.position)), -INFINITY);
    std::fill(row + column(query.position) + 1, row + size, -INFINITY);
    row[size - LANES] = query.sink;
    totals[q] = exponentiate(row, size);
  }
  constexpr int WIDEST = QUERIES == 1 ? 8 : 4;
  auto add = dim % (WIDEST * LANES) == 0 ? mix<QUERIES, WIDEST, T>
             : dim % (4 * LANES) == 0    ? mix<QUERIES, 4, T>
                                         : mix<QUERIES, 1, T>;
  std::fill_n(mixed, rows * dim, 0.0f);
  for (i64 at = start; at < stop; at += page) {
    const T* values = in.cache.values + in.place(at);
    for (i64 q = 0, offset = column(at); q < rows; q += QUERIES)
      add(scores + q * size + offset, size, values, std::min(page, stop - at), dim, mixed + q * dim);
  }
  for (i64 q = 0; q < count; q++)
    for (i64 d = 0; d < dim; d += LANES) store(queries[q].output + d, load(mixed + q * dim + d) / totals[q]);
}

// Store one new token of each row, and attend from it. Query, key and value each come with the
// strides of a head and of a row. A row of `tables` lists that row's pages. A row at position -1
// is padding.
template <class T>
void step_attention(const T* query, i64 q_head, i64 q_row, const T* key, i64 k_head, i64 k_row,
                    const T* value, i64 v_head, i64 v_row, const Cache<T>* cache,
                    const i64* tables, i64 table_width, i64 page, const i64* positions,
                    const float* sinks, T* output, i64 rows, i64 heads, i64 key_heads, i64 dim,
                    i64 window, double scale) {
  i64 sharing = heads / key_heads;
#pragma omp parallel for schedule(dynamic)
  for (i64 task = 0; task < rows * key_heads; task++) {
    i64 key_head = task / rows, row = task % rows, first = key_head * sharing, position = positions[row];
    if (position < 0) {
      std::fill_n(output + (row * heads + first) * dim, sharing * dim, T{});
      continue;
    }
    Sequence<T> sequence{*cache, tables + row * table_width, key_head, page, dim, window};
    i64 place = sequence.place(position);
    std::copy_n(key + key_head * k_head + row * k_row, dim, cache->keys + place);
    std::copy_n(value + key_head * v_head + row * v_row, dim, cache->values + place);

    static thread_local std::vector<Query<T>> queries;
    queries.clear();
    for (i64 head = first; head < first + sharing; head++)
      queries.push_back({query + head * q_head + row * q_row, output + (row * heads + head) * dim,
                         position, sinks ? sinks[head] : -INFINITY});
    (sharing > TILE / 2 ? attend<TILE, T> : attend<1, T>)(queries, sequence, scale);
  }
}

// A row of `groups` lists consecutive tokens of one sequence, and is filled up with -1.
struct Layout {
  const i64 *tables, *rows, *positions, *groups;
  i64 table_width, group_count, group_width, page;
};

// Attend from tokens whose keys are stored. The query comes with the strides of a head and of a
// token. The heads that share a key head count as further queries.
template <class T>
void prefill_attention(const T* query, i64 q_head, i64 q_token, const Cache<T>* cache,
                       const Layout* layout, const float* sinks, T* output, i64 heads,
                       i64 key_heads, i64 dim, i64 window, double scale) {
  const Layout at = *layout;
  i64 sharing = heads / key_heads, blocks = (at.group_width * sharing + BLOCK - 1) / BLOCK;
#pragma omp parallel for schedule(dynamic)
  for (i64 task = 0; task < key_heads * at.group_count * blocks; task++) {
    i64 key_head = task / blocks / at.group_count, first = task % blocks * BLOCK;
    const i64* tokens = at.groups + task / blocks % at.group_count * at.group_width;
    i64 count = (std::find(tokens, tokens + at.group_width, -1) - tokens) * sharing;

    static thread_local std::vector<Query<T>> queries;
    queries.clear();
    for (i64 q = first; q < std::min(first + BLOCK, count); q++) {
      i64 token = tokens[q / sharing], head = key_head * sharing + q % sharing;
      queries.push_back({query + head * q_head + token * q_token, output + (token * heads + head) * dim,
                         at.positions[token], sinks ? sinks[head] : -INFINITY});
    }
    if (queries.empty()) continue;
    const i64* table = at.tables + at.rows[tokens[0]] * at.table_width;
    attend<TILE>(queries, Sequence<T>{*cache, table, key_head, at.page, dim, window}, scale);
  }
}

EXPORT(step_attention)
EXPORT(prefill_attention)

}  // namespace paged
