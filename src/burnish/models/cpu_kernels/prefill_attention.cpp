// Attention from a sequence's new tokens to its pages in the cache, which hold their keys too.
//
// The heads that share a key head count as further queries, so even a short turn fills the lanes.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kv_cache.h"
#include "query_block.h"

namespace prefill {

// A row of `groups` lists consecutive tokens of one sequence, and is filled up with -1.
struct Layout {
  const i64 *tables, *rows, *positions, *groups;
  i64 table_width, group_count, group_width, page;
};

template <class T>
const float* widened(const T* from, i64 size, std::vector<float>& to) {
  for (i64 i = 0; i < size; i += LANES) store(&to[i], load(from + i));
  return to.data();
}

// The query comes with the strides of a head and of a token. A window of 0 is none.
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
    i64 size = std::find(tokens, tokens + at.group_width, -1) - tokens;
    if ((size = std::min<i64>(BLOCK, size * sharing - first)) <= 0) continue;
    auto token = [&](i64 q) { return tokens[(first + std::min(q, size - 1)) / sharing]; };
    auto head = [&](i64 q) { return key_head * sharing + (first + q) % sharing; };

    static thread_local std::vector<Pair> storage;
    static thread_local std::vector<float> wide;
    storage.assign(2 * dim + at.page + TILE, {});
    wide.resize((at.page + TILE) * dim);
    Pair *queries = storage.data(), *mixed = queries + dim, *scores = mixed + dim, most, total;
    Ints position[2];
    for (i64 q = 0; q < BLOCK; q++) {
      const float* row = widened(query + head(q) * q_head + token(q) * q_token, dim, wide);
      for (i64 d = 0; d < dim; d++) queries[d].half[q / LANES][q % LANES] = row[d] * float(scale);
      position[q / LANES][q % LANES] = at.positions[token(q)];
      most.half[q / LANES][q % LANES] = sinks ? sinks[head(q)] : -1e30f;
      total.half[q / LANES][q % LANES] = sinks != nullptr;
    }

    const i64* table = at.tables + at.rows[token(0)] * at.table_width;
    i64 stop = at.positions[token(size - 1)] + 1, reach = window ? std::min(window, stop) : stop;
    for (i64 start = std::max<i64>(0, at.positions[token(0)] + 1 - reach), count; start < stop; start += count) {
      count = std::min(at.page - start % at.page, stop - start);
      i64 place = (key_head * cache->slots + table[start / at.page] * at.page + start % at.page) * dim;
      const float* keys = widened(cache->keys + place, count * dim, wide);
      product(
          count, dim, [=](i64 key, i64 d) { return keys[key * dim + d]; },
          [=](i64 d) { return queries[d]; }, [=](i64 key, Pair sum) { scores[key].set(sum); });
      Pair kept;
      for (int h = 0; h < 2; h++) {
        Vec highest = most.half[h], sum = {};
        for (i64 key = 0; key < count; key++) {
          Ints distance = position[h] - int(start + key);
          Vec score = (distance >= 0) & (distance < int(reach)) ? scores[key].half[h] : -INFINITY;
          scores[key].half[h] = score, highest = score > highest ? score : highest;
        }
        for (i64 key = 0; key < count; key++) sum += scores[key].half[h] = exp(scores[key].half[h] - highest);
        kept.half[h] = exp(most.half[h] - highest);
        most.half[h] = highest, total.half[h] = total.half[h] * kept.half[h] + sum;
      }
      const float* values = widened(cache->values + place, count * dim, wide);
      product(
          dim, count, [=](i64 d, i64 key) { return values[key * dim + d]; },
          [=](i64 key) { return scores[key]; },
          [&](i64 d, Pair sum) {
            for (int h = 0; h < 2; h++) mixed[d].half[h] = mixed[d].half[h] * kept.half[h] + sum.half[h];
          });
    }

    for (i64 q = 0; q < size; q++) {
      for (i64 d = 0; d < dim; d++) wide[d] = mixed[d].half[q / LANES][q % LANES];
      T* result = output + (token(q) * heads + head(q)) * dim;
      for (i64 d = 0; d < dim; d += LANES) store(result + d, load(&wide[d]) / total.half[q / LANES][q % LANES]);
    }
  }
}

EXPORT(prefill_attention)

}  // namespace prefill
