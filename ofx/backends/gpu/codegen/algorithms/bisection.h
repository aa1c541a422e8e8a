// Eigenvalues or singular values alone, of small finite matrices, which docs/linear-algebra.md describes. Reflections
// reduce a matrix to two diagonals, and then each thread finds one value by bisection.
#ifndef OFX_BISECTION
#define OFX_BISECTION
namespace bisection {

// A matrix is scaled to about 2^EXPONENT, so that squares stay in range down to a NEGLIGIBLE one.
template <class T> struct Format;
template <> struct Format<float> {
  typedef u32 Bits;
  static const int EXPONENT = 40, BIAS = 127, DIGITS = 23;
  static constexpr float NEGLIGIBLE = 0x1p-100f;
};
template <> struct Format<double> {
  typedef u64 Bits;
  static const int EXPONENT = 400, BIAS = 1023, DIGITS = 52;
  static constexpr double NEGLIGIBLE = 0x1p-960;
};

// An error of an ulp or two in a count's pivot is no worse than one in the matrix.
INLINE float inverse(float x) { return quick_inverse(x); }
INLINE double inverse(double x) { return 1 / x; }

// Applies to `y`, if it is `wanted`, the reflection that leaves only the first element of `x`, and gives that element.
template <int X, int Y, class T> INLINE T reflect(const T* x, T* y, int length, bool wanted) {
  if (!wanted) return 0;
  T squares = 0, dot = 0;
#pragma unroll 4
  for (int j = 1; j < length; j++) squares = fma(x[j * X], x[j * X], squares), dot = fma(x[j * X], y[j * Y], dot);
  if (squares < Format<T>::NEGLIGIBLE) return x[0];
  const T image = -copysign(sqrt(fma(x[0], x[0], squares)), x[0]), head = x[0] - image;
  const T factor = fma(head, y[0], dot) / (image * head);
  y[0] = fma(factor, head, y[0]);
#pragma unroll 4
  for (int j = 1; j < length; j++) y[j * Y] = fma(factor, x[j * X], y[j * Y]);
  return image;
}

// The eigenvalue that has `before` below it, a bit at a time. Each of the `bands` is an element of the diagonal and the
// square of the one before it. As many pivots of an elimination are negative as there are eigenvalues below its shift.
template <int LENGTH, class T> INLINE T eigenvalue(const Pack<T, 2>* bands, int before) {
  typedef typename Format<T>::Bits Bits;
  const Bits TOP = (Bits)1 << (8 * sizeof(T) - 1);
  const T NEGLIGIBLE = Format<T>::NEGLIGIBLE;
  const auto number = [&](Bits rank) { return bitcast<T>(rank & TOP ? rank ^ TOP : ~rank); };
  Bits rank = 0;
#pragma unroll 1
  for (Bits bit = TOP; bit; bit /= 2) {
    const T shift = number(rank | bit);
    T pivot = 1;
    int below = 0;
#pragma unroll 12
    for (int j = 0; j < LENGTH; j++) {
      const Pack<T, 2> band = bands[j];
      pivot = fma(-band.at[1], inverse(pivot), band.at[0] - shift);
      pivot = fabs(pivot) < NEGLIGIBLE ? NEGLIGIBLE : pivot;
      below += pivot < 0;
    }
    if (below <= before) rank |= bit;
  }
  return fabs(number(rank)) <= NEGLIGIBLE ? 0 : number(rank);
}

// A thread for each row. The singular values of a bidiagonal matrix are the eigenvalues of a tridiagonal one that has
// its elements beside a diagonal of zeros.
template <class T, int N, int MATRICES, bool SYMMETRIC> INLINE void values(const T* a, T* out, i32* status, u64 count) {
  typedef Format<T> F;
  const int ODD = N | 1, LENGTH = SYMMETRIC ? N : 2 * N;
  __shared__ T tiles[MATRICES][N * ODD];
  __shared__ Pack<T, 2> all_bands[MATRICES][LENGTH | 1];
  __shared__ u32 exponents[MATRICES];
  const int i = threadIdx.x % N, team = threadIdx.x / N;
  const u64 matrix = (u64)blockIdx.x * MATRICES + team;
  T* const tile = tiles[team];
  Pack<T, 2>* const bands = all_bands[team];

  T largest = 0;
  a += (matrix < count ? matrix : count - 1) * N * N + i;
#pragma unroll 8
  for (int j = 0; j < N; j++) {
    const T x = SYMMETRIC && j < i ? 0 : a[j * N];
    largest = fmax(largest, fabs(x));
    if (!SYMMETRIC || j >= i) tile[j * ODD + i] = x;
    if (SYMMETRIC && j > i) tile[i * ODD + j] = x;
  }
  if (i == 0) exponents[team] = F::EXPONENT + 1;
  __syncthreads();
  atomicMax(exponents + team, (u32)(bitcast<typename F::Bits>(largest) >> F::DIGITS));
  __syncthreads();
  const T scale = bitcast<T>((typename F::Bits)(2 * F::BIAS + F::EXPONENT - exponents[team]) << F::DIGITS);
  for (int j = 0; j < N; j++) tile[j * ODD + i] *= scale;
  __syncthreads();

  // The last thread takes part in every reflection, so it notes what they leave.
  T across = 0;
#pragma unroll 1
  for (int k = 0; k < N - 1; k++) {
    T* const column = tile + (k + SYMMETRIC) * ODD;
    const T down = reflect<ODD, ODD>(column + k, column + i, N - k - SYMMETRIC, i > k);
    if (i == N - 1 && SYMMETRIC) bands[k] = {{tile[k * ODD + k], across * across}};
    if (i == N - 1 && !SYMMETRIC) bands[2 * k] = {{0, across * across}}, bands[2 * k + 1] = {{0, down * down}};
    __syncthreads();
    const T* const x = SYMMETRIC ? column + k : column + k + 1;
    across = reflect<SYMMETRIC ? ODD : 1, 1>(x, tile + i * ODD + k + 1, N - k - 1, i > k);
    __syncthreads();
  }
  if (i == N - 1) {
    const T last = tile[i * ODD + i];
    bands[SYMMETRIC ? i : 2 * i] = {{SYMMETRIC ? last : 0, across * across}};
    if (!SYMMETRIC) bands[LENGTH - 1] = {{0, last * last}};
  }
  __syncthreads();
  if (matrix >= count) return;
  const T value = eigenvalue<LENGTH>(bands, SYMMETRIC ? i : LENGTH - 1 - i) / scale;
  out[matrix * N + i] = SYMMETRIC ? value : fabs(value);
  if (i == 0) status[matrix] = 0;
}

}  // namespace bisection
#endif
