// y = x @ weight.T for at most 64 rows of x, as in decoding. For AVX-512's 32 registers.
//
// The weights come from main memory and are used once, so fetching them takes as long as the
// arithmetic. A BLAS does one after the other. Here the rows of x lie along the vector lanes,
// the weights are read as they are stored, and the next ones are fetched during the arithmetic.
#include <immintrin.h>

#include <algorithm>
#include <vector>

#include "simd.h"

constexpr int PANEL = 16;  // Outputs that are written together. Every weight has a multiple.

// columns[k * VECS + v] holds input k of the rows from v * LANES on.
template <int VECS, class T>
void gather_columns(const T* x, i64 rows, i64 inputs, Vec* columns) {
  for (int v = 0; v < VECS; v++)
    for (i64 k = 0; k < inputs; k += LANES) {
      Vec block[LANES];
      for (int i = 0; i < LANES; i++)
        block[i] = v * LANES + i < rows ? load(x + (v * LANES + i) * inputs + k) : Vec{};
      transpose(block);
      for (int i = 0; i < LANES; i++) columns[(k + i) * VECS + v] = block[i];
    }
}

inline const float* as_floats(const float* weights, float*) { return weights; }

inline const float* as_floats(const Bf16* weights, float* buffer) {
  store(buffer, load(weights));
  // Have it read back from memory: taking a lane out of a register competes with the arithmetic.
  asm("" : "+m"(*(float(*)[LANES])buffer));
  return buffer;
}

// As many outputs as the registers hold: results[v][first + r] for each of OUTS rows of weight.
template <int VECS, int OUTS, class T>
inline void multiply(const Vec* columns, const T* weight, i64 inputs, Vec (*results)[PANEL],
                     int first) {
  Vec totals[OUTS][VECS] = {};
  for (i64 k = 0; k < inputs; k += LANES) {
    const float* part[OUTS];
    float widened[OUTS][LANES];
#pragma GCC unroll 16
    for (int r = 0; r < OUTS; r++) {
      __builtin_prefetch(weight + (r + OUTS) * inputs + k, 0, /* into the second level */ 2);
      part[r] = as_floats(weight + r * inputs + k, widened[r]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
#pragma GCC unroll 16
      for (int r = 0; r < OUTS; r++)
#pragma GCC unroll 4
        for (int v = 0; v < VECS; v++) totals[r][v] += columns[(k + i) * VECS + v] * part[r][i];
  }
  for (int r = 0; r < OUTS; r++)
    for (int v = 0; v < VECS; v++) results[v][first + r] = totals[r][v];
}

// The same with the processor's bf16 arithmetic, in which each 32-bit lane is two inputs.
template <int VECS, int OUTS>
inline void multiply_pairs(const Vec* columns, const float* weight, i64 pairs,
                           Vec (*results)[PANEL], int first) {
  Vec totals[OUTS][VECS] = {};
  for (i64 k = 0; k < pairs; k += LANES) {
#pragma GCC unroll 16
    for (int r = 0; r < OUTS; r++) __builtin_prefetch(weight + OUTS * (pairs + k) + r * LANES, 0, 2);
#pragma GCC unroll 4
    for (i64 i = k; i < k + LANES; i++)
#pragma GCC unroll 16
      for (int r = 0; r < OUTS; r++) {
        Vec pair = _mm512_set1_ps(weight[r * pairs + i]);
#pragma GCC unroll 4
        for (int v = 0; v < VECS; v++)
          asm("vdpbf16ps %2, %1, %0" : "+v"(totals[r][v]) : "v"(columns[i * VECS + v]), "v"(pair));
      }
  }
#pragma GCC unroll 16
  for (int r = 0; r < OUTS; r++)
#pragma GCC unroll 4
    for (int v = 0; v < VECS; v++) results[v][first + r] = totals[r][v];
}

// For each weight: its address, its bias's address or 0, and its number of outputs.
template <class T>
struct Layer {
  const T *weight, *bias;
  i64 outputs;
};

template <bool PAIRS, int VECS, int OUTS, class T>
void run(const T* x, const Layer<T>* layers, T* y, i64 rows, i64 inputs, i64 outputs) {
#pragma omp parallel
  {
    static thread_local std::vector<Vec> columns;
    columns.resize(std::max<size_t>(columns.size(), inputs * VECS));
    if (PAIRS)
      gather_columns<VECS>((const float*)x, rows, inputs / 2, columns.data());
    else
      gather_columns<VECS>(x, rows, inputs, columns.data());
#pragma omp for schedule(static) nowait
    for (i64 output = 0; output < outputs; output += PANEL) {
      const Layer<T>* layer = layers;
      i64 within = output;
      while (within >= layer->outputs) within -= layer++->outputs;
      Vec results[VECS][PANEL];
      for (int first = 0; first < PANEL; first += OUTS) {
        const T* weight = layer->weight + (within + first) * inputs;
        if (PAIRS)
          multiply_pairs<VECS, OUTS>(columns.data(), (const float*)weight, inputs / 2, results, first);
        else
          multiply<VECS, OUTS>(columns.data(), weight, inputs, results, first);
      }
      Vec bias = layer->bias ? load(layer->bias + within) : Vec{};
      for (int v = 0; v < VECS; v++) {
        transpose(results[v]);
        for (i64 row = v * LANES; row < std::min<i64>(rows, (v + 1) * LANES); row++)
          store(y + row * outputs + output, results[v][row % LANES] + bias);
      }
    }
  }
}

template <class T, bool PAIRS = false>
void thin_product(const T* x, const Layer<T>* layers, T* y, i64 rows, i64 inputs, i64 outputs) {
  auto variant = rows <= 16 ? run<PAIRS, 1, 16, T> : rows <= 32 ? run<PAIRS, 2, 8, T>
                 : rows <= 48 ? run<PAIRS, 3, 8, T> : run<PAIRS, 4, 4, T>;
  variant(x, layers, y, rows, inputs, outputs);
}

EXPORT(thin_product)
extern "C" {
decltype(&thin_product<Bf16>) thin_product_in_pairs_bfloat16 = thin_product<Bf16, true>;
}
