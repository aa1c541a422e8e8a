// Cholesky, LU and triangular solves of small matrices, which docs/linear-algebra.md describes.
// A block has several MATRICES of N rows. Each has a tile of shared memory, which holds N lines.
#ifndef OFX_ELIMINATION
#define OFX_ELIMINATION
namespace elimination {

INLINE u32 at_most(u64 count, u32 limit) { return count < limit ? count : limit; }

// A thread's registers hold the elements of its row that are not finished. Each step finishes the first, and moves the
// others up by one. So every step uses the same registers, and the steps can be a loop.
template <class T, int N> struct Row {
  static const int VECTOR = 16 / sizeof(T), LINE = (N + VECTOR - 1) / VECTOR * VECTOR;
  T at[LINE];

  // Subtracts `factor` times a line from the first `width` elements, and drops the first.
  __device__ void eliminate(int width, T factor, const T* line) {
#pragma unroll
    for (int start = 0; start < LINE; start += VECTOR) {
      const Pack<T, VECTOR> part = load<VECTOR>(line + start, start < width);
#pragma unroll
      for (int j = start; j < start + VECTOR; j++)
        if (j > 0 && j < width) at[j - 1] = multiply_add(-factor, part.at[j - start], at[j]);
    }
  }
  __device__ void publish(int width, T* line) const {
#pragma unroll
    for (int start = 0; start < LINE; start += VECTOR) {
      Pack<T, VECTOR> part;
#pragma unroll
      for (int j = 0; j < VECTOR; j++) part.at[j] = at[start + j];
      if (start < width) store<VECTOR>(line + start, part);
    }
  }
};

// Calls `step(k, width)` for each k below N, in a few loops. The width is a constant of each, and at least N - k.
template <int N, class Step> INLINE void each_step(Step step) {
  const int LENGTH = N <= 32 ? 4 : N <= 64 ? 8 : 16;
#pragma unroll
  for (int first = 0; first < N; first += LENGTH) {
#pragma unroll 1
    for (int k = first; k < (first + LENGTH < N ? first + LENGTH : N); k++) step(k, N - first);
  }
}

// A thread for each row. Line k of a tile becomes column k of the factor, from the diagonal down, times its root,
// and conjugated.
template <class T, int N, int MATRICES, int TILE, bool SYMMETRIZE> INLINE void cholesky(const T* a, T* out, u64 count) {
  const int LINE = Row<T, N>::LINE, ODD = N | 1;
  alignas(16) __shared__ T tiles[MATRICES * TILE];
  const int i = threadIdx.x % N;
  const u64 matrix = (u64)blockIdx.x * MATRICES + threadIdx.x / N;
  T* const tile = tiles + threadIdx.x / N * TILE;
  Row<T, N> row;
  a += (matrix < count ? matrix : count - 1) * N * N + i;
#pragma unroll
  for (int j = 0; j < N; j++) row.at[j] = load<1>(a + j * N, SYMMETRIZE || j >= i).at[0];
#pragma unroll
  for (int j = 0; j < N; j++) tile[j * ODD + i] = row.at[j];
  __syncthreads();
#pragma unroll
  for (int j = 0; j < N; j++)
    row.at[j] = SYMMETRIZE ? conjugate(row.at[j]) * 0.5f + tile[i * ODD + j] * 0.5f : tile[i * ODD + j];
  __syncthreads();
  bool is_positive = true;
  each_step<N>([&](int k, int width) {
    T* const line = tile + k * LINE;
    if (i >= k) line[i - k] = conjugate(row.at[0]);
    __syncthreads();
    is_positive &= real(line[0]) > 0;
    if (i > k) row.eliminate(width, quotient(row.at[0], real(line[0])), line);
  });
  if (matrix >= count) return;
  const T* const column = tile + i * (LINE - 1);
  const Real<T> root = is_positive ? sqrt(real(column[i])) : not_a_number(Real<T>()), inverse = 1 / root;
  const T diagonal = chosen(is_positive, T(root), not_a_number(T()));
  out += matrix * N * N + i;
#pragma unroll 8
  for (int j = 0; j < N; j++) out[j * N] = j > i ? conjugate(column[j]) * inverse : chosen(j == i, diagonal, T(0));
}

// A row that might be the pivot. The bits of sizes are in order even with NaN, and the higher row wins a tie.
template <class Bits> struct Candidate { Bits size; u16 place, lane; };
template <class Bits> INLINE Candidate<Bits> swap_lanes(Candidate<Bits> x, int distance) {
  const u32 both = swap_word(x.place << 16 | x.lane, distance);
  return {::swap_lanes(x.size, distance), (u16)(both >> 16), (u16)both};
}
INLINE u32 size_bits(float x) { return bitcast<u32>(fabsf(x)) + 1; }
INLINE u64 size_bits(double x) { return bitcast<u64>(fabs(x)) + 1; }
template <class T> INLINE auto size_bits(Complex<T> x) { return size_bits(sum_of_parts(x)); }

// A thread for each row, in teams of LANES. Rows stay where they are until the end, and each knows its `place`.
template <class T, int N, int MATRICES, int LANES>
INLINE void lu(const T* a, T* out, i32* pivots, i32* order, u64 count) {
  typedef Candidate<decltype(size_bits(T()))> Pivot;
  typedef Team<1, LANES> Lanes;
  const int LINE = Row<T, N>::LINE, ODD = N | 1;
  alignas(16) __shared__ T lines[MATRICES][2][LINE];
  __shared__ T tiles[MATRICES][N * ODD];
  __shared__ Pivot parts[(MATRICES * LANES + WAVEFRONT - 1) / WAVEFRONT];
  __shared__ u8 origins[MATRICES][N];
  __shared__ u32 has_nan[MATRICES];
  const int i = threadIdx.x % LANES, team = threadIdx.x / LANES;
  const u64 matrix = (u64)blockIdx.x * MATRICES + team;
  T* const tile = tiles[team];
  Row<T, N> row = {};
  bool saw_nan = false;
  if (i == 0) has_nan[team] = 0;
  if (i < N) {
    a += (matrix < count ? matrix : count - 1) * N * N + i;
#pragma unroll
    for (int j = 0; j < N; j++) row.at[j] = a[j * N];
#pragma unroll
    for (int j = 0; j < N; j++) tile[j * ODD + i] = row.at[j], saw_nan |= !(row.at[j] == row.at[j]);
  }
  __syncthreads();
  if (saw_nan) atomicOr(has_nan + team, 1u);
  if (i < N) {
#pragma unroll
    for (int j = 0; j < N; j++) row.at[j] = tile[i * ODD + j];
  }
  int place = i < N ? i : -1, swapped_with = 0;
  const auto better = [](Pivot x, Pivot y) { return x.size > y.size || (x.size == y.size && x.place < y.place) ? x : y; };
  each_step<N>([&](int k, int width) {
    T* const line = lines[team][k % 2];
    Pivot pivot = Lanes::in_wavefront(Pivot{place >= k ? size_bits(row.at[0]) : 0, (u16)place, (u16)i}, better);
    if constexpr (LANES > WAVEFRONT) {
      Lanes::publish(parts, pivot);
      __syncthreads();
      pivot = Lanes::collect(parts, better);
    }
    if (i == pivot.lane) row.publish(width, line);
    place = i == pivot.lane ? k : place == k ? pivot.place : place;
    if (i == k) swapped_with = pivot.place;
    __syncthreads();
    if (i < N - k) tile[pivot.lane * ODD + k + i] = line[i];
    if (place > k) {
      const T factor = tile[i * ODD + k] = quotient(row.at[0], chosen(line[0] == T(0), T(1), line[0]));
      row.eliminate(width, factor, line);
    }
  });
  if (i < N) origins[team][place] = i;
  __syncthreads();
  if (i >= N || matrix >= count) return;
  pivots[matrix * N + i] = swapped_with;
  order[matrix * N + i] = origins[team][i];
  out += matrix * N * N + i;
#pragma unroll 8
  for (int j = 0; j < N; j++) out[j * N] = chosen(has_nan[team], not_a_number(T()), tile[origins[team][j] * ODD + i]);
}

// A triangular system, seen so that its matrix is lower. One that is solved from the last row up is reversed.
template <class Element, int SIDE, bool LOWER, bool TRANSPOSE, bool IS_UNIT> struct System {
  typedef Element T;
  static const int N = SIDE, LINE = Row<T, N>::LINE;
  static const bool UNIT = IS_UNIT, IS_TRANSPOSED = TRANSPOSE;

  INLINE int row(int i) { return LOWER != TRANSPOSE ? i : N - 1 - i; }

  // Line k of each tile gets column k, from the diagonal down.
  template <int TILE, int THREADS> INLINE void read(T* tiles, const T* a, u32 matrices) {
    const int ITEMS = 8;
    const auto place = [&](u32 at) {
      const int major = row(at / N % N), minor = row(at % N), i = TRANSPOSE ? minor : major, k = TRANSPOSE ? major : minor;
      return at < matrices * N * N && i >= k + UNIT ? (int)(at / (N * N)) * TILE + k * (LINE - 1) + i : -1;
    };
#pragma unroll 1
    for (u32 first = threadIdx.x; first < matrices * N * N; first += ITEMS * THREADS) {
      T values[ITEMS];
#pragma unroll
      for (int item = 0; item < ITEMS; item++)
        values[item] = load<1>(a + first + item * THREADS, place(first + item * THREADS) >= 0).at[0];
#pragma unroll
      for (int item = 0; item < ITEMS; item++)
        if (const int to = place(first + item * THREADS); to >= 0) tiles[to] = values[item];
    }
  }
};

// A thread for each right side, in teams of LANES. A matrix with more right sides than that has several blocks.
template <class S, int MATRICES, int TILE, int LANES, int THREADS, class T>
INLINE void solve_by_columns(const T* a, const T* b, T* x, u64 count, u64 width) {
  const int N = S::N;
  alignas(16) __shared__ T tiles[MATRICES * TILE];
  const u32 chunks = (width - 1) / LANES + 1, team = threadIdx.x / LANES;
  const u64 first = (u64)(blockIdx.x / chunks) * MATRICES, column = (u64)(blockIdx.x % chunks) * LANES + threadIdx.x % LANES;
  const u32 matrices = at_most(count - first, MATRICES);
  const u64 start = ((first + team) * N + S::row(0)) * width + column;
  const i64 stride = (S::row(1) - S::row(0)) * (i64)width;
  const bool is_busy = team < matrices && column < width;
  S::template read<TILE, THREADS>(tiles, a + first * N * N, matrices);
  Row<T, N> rest;
#pragma unroll
  for (int i = 0; i < N; i++) rest.at[i] = load<1>(b + start + i * stride, is_busy).at[0];
  __syncthreads();
  if (!is_busy) return;
  x += start;
  each_step<N>([&](int k, int left) {
    const T* const line = tiles + team * TILE + k * S::LINE;
    const T solved = *x = S::UNIT ? rest.at[0] : quotient(rest.at[0], line[0]);
    rest.eliminate(left, solved, line);
    x += stride;
  });
}

// For a few right sides, a thread for each row.
template <class S, int MATRICES, int TILE, int WIDTH, class T>
INLINE void solve_by_rows(const T* a, const T* b, T* x, u64 count) {
  const int N = S::N;
  __shared__ T tiles[MATRICES * TILE], solved[2][MATRICES][WIDTH];
  const int i = threadIdx.x % N, team = threadIdx.x / N;
  const u64 first = (u64)blockIdx.x * MATRICES, start = ((first + team) * N + S::row(i)) * WIDTH;
  const bool is_busy = first + team < count;
  T rest[WIDTH];
#pragma unroll
  for (int j = 0; j < WIDTH; j++) rest[j] = load<1>(b + start + j, is_busy).at[0];
  S::template read<TILE, MATRICES * N>(tiles, a + first * N * N, at_most(count - first, MATRICES));
  __syncthreads();
#pragma unroll 4
  for (int k = 0; k < N; k++) {
    const T element = load<1>(tiles + team * TILE + k * (S::LINE - 1) + i, is_busy && i >= k + S::UNIT).at[0];
    if (i == k && is_busy) {
#pragma unroll
      for (int j = 0; j < WIDTH; j++) solved[k % 2][team][j] = rest[j] = S::UNIT ? rest[j] : quotient(rest[j], element);
    }
    __syncthreads();
    if (i > k && is_busy) {
#pragma unroll
      for (int j = 0; j < WIDTH; j++) rest[j] = multiply_add(-element, solved[k % 2][team][j], rest[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < WIDTH; j++)
    if (is_busy) x[start + j] = rest[j];
}

}  // namespace elimination
#endif
