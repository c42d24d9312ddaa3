// y = x @ weight.T for a few rows of x, as in decoding.
//
// The weights come from main memory and are used once, so fetching them takes as long as the
// arithmetic. A BLAS does one after the other. Here the inputs lie along the vector lanes, so
// the weights are read as they are stored, and the next ones are fetched during the arithmetic.
// Each sum has one order, so a row's result does not depend on the other rows.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "simd.h"

constexpr int MOST_ROWS = 64;  // For more, the weights are read again.
constexpr int PANEL = 16;  // Outputs that are written together. Every weight has a multiple.
constexpr int OUTS = 4, ROWS = LANES / OUTS;  // A tile has as many results as a vector has lanes.
constexpr i64 FETCH_AHEAD = 4096;  // Bytes beyond the tile at hand.

// For each weight: its address, its bias's address or 0, and its number of outputs.
template <class T>
struct Layer {
  const T *weight, *bias;
  i64 outputs;
};

// The values as 32-bit lanes: fp32, or with PAIRS, two bf16 values in each.
template <bool PAIRS, class T>
const float* as_lanes(const T* values, i64 count, std::vector<Vec>& widened) {
  if (PAIRS || std::is_same_v<T, float>) return (const float*)values;
  widened.resize(count / LANES);
  for (i64 i = 0; i < count; i += LANES) widened[i / LANES] = load(values + i);
  return (const float*)widened.data();
}

// Lane r * OUTS + o of the result is row r of x times row o of weight. Meanwhile, memory is
// fetched from `ahead` on, `pace` bytes for each vector of inputs.
template <bool PAIRS>
inline Vec tile(const float* x, i64 rows, const float* weight, i64 width, const char*& ahead,
                i64 pace) {
  Vec totals[LANES] = {};
  for (i64 k = 0; k < width; k += LANES, ahead += pace) {
    __builtin_prefetch(ahead, 0, /* into the second level */ 2);
    __builtin_prefetch(ahead + pace / 2, 0, 2);
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; r++) {
      Vec row = load(x + std::min<i64>(r, rows - 1) * width + k);
#pragma GCC unroll 4
      for (int o = 0; o < OUTS; o++)
        if (PAIRS)
          add_pairs(totals[r * OUTS + o], row, load(weight + o * width + k));
        else
          totals[r * OUTS + o] += row * load(weight + o * width + k);
    }
  }
  return sums(totals);
}

template <bool PAIRS, class T>
void panel(const float* x, const T* weight, const T* bias, T* y, i64 rows, i64 inputs,
           i64 outputs) {
  static thread_local std::vector<Vec> widened;
  i64 width = PAIRS ? inputs / 2 : inputs, tiles = (rows + ROWS - 1) / ROWS;
  i64 bytes = OUTS * inputs * sizeof(T), pace = bytes / (tiles * width / LANES);
  float results[MOST_ROWS][PANEL];
  for (int out = 0; out < PANEL; out += OUTS, weight += OUTS * inputs) {
    const float* lanes = as_lanes<PAIRS>(weight, OUTS * inputs, widened);
    const char* ahead = (const char*)weight + bytes + FETCH_AHEAD;
    for (i64 row = 0; row < rows; row += ROWS) {
      Vec found = tile<PAIRS>(x + row * width, rows - row, lanes, width, ahead, pace);
#pragma GCC unroll 4
      for (int r = 0; r < ROWS; r++)
        std::memcpy(results[row + r] + out, (float*)&found + r * OUTS, OUTS * sizeof(float));
    }
  }
  for (i64 row = 0; row < rows; row++)
    for (int out = 0; out < PANEL; out += LANES)
      store(y + row * outputs + out, load(results[row] + out) + (bias ? load(bias + out) : Vec{}));
}

template <class T, bool PAIRS = false>
void thin_product(const T* x, const Layer<T>* layers, T* y, i64 rows, i64 inputs, i64 outputs) {
#pragma omp parallel
  {
    static thread_local std::vector<Vec> widened;
    for (i64 first = 0; first < rows; first += MOST_ROWS) {
      i64 count = std::min<i64>(MOST_ROWS, rows - first);
      const float* lanes = as_lanes<PAIRS>(x + first * inputs, count * inputs, widened);
#pragma omp for schedule(static) nowait
      for (i64 output = 0; output < outputs; output += PANEL) {
        const Layer<T>* layer = layers;
        i64 within = output;
        while (within >= layer->outputs) within -= layer++->outputs;
        const T* bias = layer->bias ? layer->bias + within : nullptr;
        panel<PAIRS>(lanes, layer->weight + within * inputs, bias, y + first * outputs + output,
                     count, inputs, outputs);
      }
    }
  }
}

EXPORT(thin_product)
#ifdef __AVX512F__
extern "C" {
decltype(&thin_product<Bf16>) thin_product_in_pairs_bfloat16 = thin_product<Bf16, true>;
}
#endif
