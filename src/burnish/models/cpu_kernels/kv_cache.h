// One layer's cached keys and values, as the sampler describes them to a kernel.
#pragma once
#include "simd.h"

// The keys and the values are [key_heads, slots, dim].
template <class T>
struct Cache {
  T *keys, *values;
  i64 slots;
};
