// The twiddle factors of a Fourier transform's stage. docs/algorithms.md describes the rest.
#ifndef OFX_FOURIER
#define OFX_FOURIER
template <class T> INLINE Pack<T, 2> rotated(Pack<T, 2> a, Pack<T, 2> b) {
  return {{fma(a.at[0], b.at[0], -a.at[1] * b.at[1]), fma(a.at[0], b.at[1], a.at[1] * b.at[0])}};
}

// Multiplies x[t] by a root's power t. Its powers below STEP, and then the multiples of STEP, lie COUNT apart.
template <int RADIX, int STEP, int COUNT, bool INVERSE, class T>
INLINE void twiddle(Pack<T, 2>* x, const Pack<T, 2>* powers) {
#pragma unroll
  for (int t = 1; t < RADIX; t++) {
    const int low = t % STEP, high = t / STEP;
    Pack<T, 2> w = powers[(high ? STEP - 2 + high : low - 1) * COUNT];
    if (high && low) w = rotated(w, powers[(low - 1) * COUNT]);
    if (INVERSE) w.at[1] = -w.at[1];
    x[t] = rotated(x[t], w);
  }
}
#endif
